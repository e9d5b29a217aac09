"""Train PyTorch models on ragged data, with the same result on any number of workers.

The public API is the `__all__` of this module, which `__init__.pyi` lists, and that of `nn`, `features`, `formats`,
`recipes`, `recipes.panels` and `cli`. Names load on first use, so that the command starts, and data packs, without
importing torch.
"""

import os

import lazy_loader

__version__ = "0.3.0"

if os.name != "posix":
    raise ImportError("jagline does not support Windows: it needs POSIX file locks and signals. Run it under WSL 2")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
