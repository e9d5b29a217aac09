"""The probability from which each label is predicted: chosen after training, and kept in the run."""

import numpy as np
import torch

import jagline as jl
from jagline.recipes.narrative._batches import AsGraph
from jagline.recipes.narrative._defaults import scoring_batch
from jagline.recipes.narrative._design import VERSION, Design, Reading
from jagline.recipes.narrative._model import StoryModel
from jagline.recipes.narrative._scores import Decisions, choose_thresholds, kinds_of
from jagline.recipes.narrative._splits import split_off
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say

THRESHOLDS = "thresholds.json"

_FEW_STORIES = 500


def choose_and_save_thresholds(
    run: jl.Run, model: StoryModel, *, train: jl.Store, valid: jl.Store | None, each: bool, device: str
) -> None:
    design = Design.of_run(run)
    if valid is None:
        say("no --valid: thresholds are chosen on training stories")
        valid = train if len(train) <= _FEW_STORIES else split_off(train)[1]
    output = jl.predict(model, valid, batch_size=scoring_batch(valid), transform=AsGraph(design), device=device)
    logits = torch.from_numpy(choose_thresholds(Decisions.of(output), design.reading, each=each))
    thresholds = dict(zip(kinds_of(design.reading), logits.sigmoid().tolist(), strict=True))
    write_json(run.path / THRESHOLDS, {"format": "jagline-thresholds", "version": VERSION, "thresholds": thresholds})
    if len(set(thresholds.values())) == 1:
        say(f"threshold: {next(iter(thresholds.values())):.3f}")
    else:
        say("thresholds: " + ", ".join(f"{name} {threshold:.3f}" for name, threshold in thresholds.items()))


def saved_thresholds(run: jl.Run, reading: Reading) -> np.ndarray:
    """The run's threshold for each label or relation, as a logit."""
    names, path = kinds_of(reading), run.path / THRESHOLDS
    if not path.exists():
        if reading.task != "sentiment":
            say(f"{run.url or run.path} has no {THRESHOLDS} until its training ends; using 0.5")
        return np.zeros(len(names))
    saved = read_versioned(path, "thresholds", VERSION).get("thresholds")
    thresholds = [saved.get(name) if isinstance(saved, dict) else None for name in names]
    if not all(isinstance(threshold, (int, float)) and 0 <= threshold <= 1 for threshold in thresholds):
        raise jl.JaglineError(f"{path} must give a threshold from 0 to 1 for each of {', '.join(names)}")
    return torch.tensor(thresholds, dtype=torch.float64).logit().numpy()
