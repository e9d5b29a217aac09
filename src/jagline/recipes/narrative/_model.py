"""The encoder, the R-GCN layers and a task's head."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

import jagline as jl
from jagline.recipes._encoders import Encoder
from jagline.recipes.narrative._design import Design, digest
from jagline.recipes.narrative._graph import RELATIONS
from jagline.recipes.narrative._layers import EdgeScore, RelationalConv
from jagline.recipes.narrative._reader import NodeReader


class StoryModel(nn.Module):
    """Takes a batch from `AsGraph`. Gives `logits`, with the batch's `labels` and, for links, their `relations`."""

    def __init__(self, design: Design, reader: NodeReader) -> None:
        super().__init__()
        self.reader = reader
        reader.set_trainable(not design.freeze)
        width, reading = design.dim, design.reading
        self.entry = nn.Sequential(
            nn.LayerNorm(reader.width),
            nn.Dropout(design.dropout if design.freeze else design.dropout / 2),  # a trained encoder has its own
            nn.Linear(reader.width, width),
        )
        self.between = nn.Sequential(nn.GELU(), nn.Dropout(design.dropout))
        self.layers = nn.ModuleList(RelationalConv(width, len(RELATIONS)) for _ in range(design.layers))
        # Weights are inherited by name, so a head's name says what it predicts.
        if reading.task == "link":
            name, head = design.edge_score, EdgeScore(width, len(RELATIONS), diagonal=design.edge_score == "diagonal")
            self.heads = nn.ModuleDict({name: head})
        else:
            name = f"{reading.task}_{digest(reading.labels)[:8]}"
            self.heads = nn.ModuleDict({name: nn.Linear(width, len(reading.labels))})

    def forward(self, graph: Mapping[str, Any]) -> dict[str, Tensor]:
        nodes = self.entry(graph["vectors"] if "vectors" in graph else self.reader(graph))
        for layer in self.layers:
            nodes = nodes + layer(self.between(nodes), graph["edges"], graph["norms"])
        (head,) = self.heads.values()
        known = {"labels": graph["labels"]} if "labels" in graph else {}
        if "candidates" not in graph:
            return known | {"logits": head(self.between(nodes))}
        nodes = functional.layer_norm(nodes, nodes.shape[1:])  # or the score would grow with the square of their size
        return known | {"logits": head(nodes, graph["candidates"]), "relations": graph["candidates"][:, 1]}


def trained_model(run: jl.Run, encoder: Encoder) -> StoryModel:
    model = StoryModel(Design.of_run(run), NodeReader(encoder, pretrained=False))
    run.load_weights(model)
    return model
