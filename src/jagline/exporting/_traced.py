"""The export of a recipe that has no `OnnxForm`: its model is traced as it is, on rows that the run keeps."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

import jagline as jl
from jagline.exporting._folder import DESCRIPTION
from jagline.exporting._form import Port
from jagline.exporting.own_model._export import write_model
from jagline.exporting.own_model._trees import leaves_of, map_columns
from jagline.loading._ragged import Ragged
from jagline.pipeline._run_records import EXAMPLE, TEST_SPLIT
from jagline.runs._layout import CONFIG


class TracedForm:
    """Stands in for an `OnnxForm`. Its inputs and outputs are known once an export has been written."""

    batch_size = None
    history_files = ()

    def __init__(self, scorer: Any) -> None:
        self._scorer, run = scorer, scorer.run
        self.files = [name for name in run._config["files"] if name not in (EXAMPLE, TEST_SPLIT, CONFIG)]
        self._description: dict[str, Any] | None = None

    def write(self, model: nn.Module, folder: Path) -> dict[str, Any]:
        """Write and check the model, and return its part of the description."""
        rows = self._scorer.task.encoded(jl.Store(self._scorer.run.path / EXAMPLE))
        example = rows.batch(range(len(rows.store)))
        return write_model(model, folder, example) | {"output_tree": map_columns(model(example), "output", _as_named)}

    def described_by(self, description: dict[str, Any]) -> None:
        self._description = description

    @property
    def inputs(self) -> list[Port]:
        return self._ports("inputs")

    @property
    def outputs(self) -> list[Port]:
        return self._ports("outputs")

    def feed(self, batch: Any) -> dict[str, Tensor]:
        return {name: leaf.tensor for name, leaf in leaves_of(batch, "input").items()}

    def restore(self, outputs: dict[str, Tensor], batch: Any) -> Any:
        # An output that shares an input's name was renamed.
        named = {name.removeprefix("output_"): tensor for name, tensor in outputs.items()} | outputs
        return _filled(self._described["output_tree"], named)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorer": None}  # a worker only feeds and restores

    @property
    def _described(self) -> dict[str, Any]:
        if self._description is None:
            raise jl.JaglineError(f"this recipe's inputs are those in an export's {DESCRIPTION}; load the export")
        return self._description

    def _ports(self, side: str) -> list[Port]:
        return [Port(**port | {"shape": tuple(port["shape"])}) for port in self._described[side]]


def _as_named(name: str, output: Any) -> str | None:
    return name if isinstance(output, (Tensor, Ragged)) else None


def _filled(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """The model's output, from JSON of the same shape that has a name in the place of each tensor or Ragged."""
    if isinstance(tree, dict):
        return {key: _filled(branch, tensors) for key, branch in tree.items()}
    if isinstance(tree, list):
        return tuple(_filled(branch, tensors) for branch in tree)
    if tree is None or tree in tensors:
        return tensors.get(tree)
    rows: Any = tensors[f"{tree}_values"]
    for name in sorted((name for name in tensors if name.startswith(f"{tree}_offsets")), reverse=True):
        rows = Ragged(rows, tensors[name])
    return rows
