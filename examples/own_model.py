"""A model of your own on ragged rows. Each of these gives the same weights, bit for bit:

python own_model.py
torchrun --nproc-per-node 2 own_model.py
mpirun -n 2 python own_model.py
srun --ntasks 2 python own_model.py
horovodrun --gloo -np 2 python own_model.py
"""

import random

import torch
from torch import nn

import jagline as jl


class Bag(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = jl.Embedding(1000, 16)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 1))

    def forward(self, batch: dict) -> torch.Tensor:
        return self.head(self.words.sum(batch["words"])).squeeze(1)


def made_up_rows(count: int, seed: int) -> list[dict]:
    generator = random.Random(seed)
    texts = [generator.choices(range(1000), k=generator.randint(1, 20)) for _ in range(count)]
    return [{"words": words, "label": float(min(words) < 50)} for words in texts]


def train(out: str) -> jl.Run:
    torch.manual_seed(0)
    return jl.fit(
        Bag(),
        nn.BCEWithLogitsLoss(),
        made_up_rows(5000, seed=0),
        valid=made_up_rows(500, seed=1),
        metrics=["auc"],
        out=out,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.02),
        batch_size=128,
        epochs=2,
        exact=True,
    )


if __name__ == "__main__":
    print(train("runs/own-model").metrics)
