"""Train PyTorch models on ragged data, with the same result on any number of workers.

The public API is the `__all__` of this module, and of `nn`, `features`, `formats`, `recipes`, `recipes.panels`
and `cli` in it.
Names load on first use, so that the command starts, and data packs, without importing torch.
"""

import os
from typing import TYPE_CHECKING

from jagline.util._errors import JaglineError, WorkerError
from jagline.util._lazy import lazy_exports

__version__ = "0.2.0"

if os.name != "posix":
    raise ImportError("jagline does not support Windows: it needs POSIX file locks and signals. Run it under WSL 2")

if TYPE_CHECKING:
    from jagline import features, formats, nn, recipes
    from jagline.cluster._launchers import Cluster
    from jagline.loading._loader import Loader, take
    from jagline.loading._progress import Context, progress
    from jagline.loading._ragged import Ragged
    from jagline.pipeline._export import export
    from jagline.pipeline._load import Model, Predictions, load
    from jagline.pipeline._train import train
    from jagline.runs._run import Run
    from jagline.store._store import Store
    from jagline.store._write import write
    from jagline.tables._embedding import Embedding
    from jagline.tools._bench import Benchmark, bench
    from jagline.tools._report._page import report
    from jagline.tools._verify import Verdict, verify
    from jagline.training._callbacks import Event, Unfreeze, WeightAverage
    from jagline.training._fit import fit
    from jagline.training._losses import Loss, WholeBatch, log
    from jagline.training._options import (
        Attachments,
        Batching,
        Continue,
        Logging,
        Recovery,
        Schedule,
        Scheduler,
        Validation,
    )
    from jagline.training._predict import evaluate, predict

__all__ = [
    "Attachments",
    "Batching",
    "Benchmark",
    "Cluster",
    "Context",
    "Continue",
    "Embedding",
    "Event",
    "JaglineError",
    "Loader",
    "Logging",
    "Loss",
    "Model",
    "Predictions",
    "Ragged",
    "Recovery",
    "Run",
    "Schedule",
    "Scheduler",
    "Store",
    "Unfreeze",
    "Validation",
    "Verdict",
    "WeightAverage",
    "WholeBatch",
    "WorkerError",
    "bench",
    "evaluate",
    "export",
    "features",
    "fit",
    "formats",
    "load",
    "log",
    "nn",
    "predict",
    "progress",
    "recipes",
    "report",
    "take",
    "train",
    "verify",
    "write",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "cluster._launchers": ["Cluster"],
            "loading._loader": ["Loader", "take"],
            "loading._progress": ["Context", "progress"],
            "loading._ragged": ["Ragged"],
            "tables._embedding": ["Embedding"],
            "pipeline._export": ["export"],
            "pipeline._load": ["Model", "Predictions", "load"],
            "pipeline._train": ["train"],
            "store._store": ["Store"],
            "store._write": ["write"],
            "tools._bench": ["Benchmark", "bench"],
            "tools._report._page": ["report"],
            "tools._verify": ["Verdict", "verify"],
            "training._callbacks": ["Event", "Unfreeze", "WeightAverage"],
            "training._fit": ["fit"],
            "training._losses": ["Loss", "WholeBatch", "log"],
            "training._options": [
                "Attachments",
                "Batching",
                "Continue",
                "Logging",
                "Recovery",
                "Schedule",
                "Scheduler",
                "Validation",
            ],
            "training._predict": ["evaluate", "predict"],
            "runs._run": ["Run"],
        },
        subpackages=["features", "formats", "nn", "recipes"],
    )
