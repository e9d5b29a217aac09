"""Two towers with in-batch negatives. Every row meets the whole batch's items, on any workers and slices."""

import random

import torch
from torch import Tensor, nn

import jagline as jl


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.items = jl.Embedding(1000, 16, std=0.3)
        self.user_tower = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, batch: dict) -> tuple[Tensor, Tensor]:
        users = self.user_tower(jl.nn.pool(self.items(batch["history"]), "mean"))
        return self.log_scale.exp() * users, self.items(batch["item"])


def in_batch_softmax(output: tuple[Tensor, Tensor], batch: dict) -> Tensor:
    users, items = output
    scores, own = users @ items.T, torch.arange(len(users), device=users.device)
    jl.log("own_item_first", (scores.argmax(1) == own).float())
    return nn.functional.cross_entropy(scores, own)


def made_up_rows() -> list[dict]:
    """Each user keeps to one of 50 kinds of item."""
    generator = random.Random(0)
    kinds = [range(generator.randrange(50), 1000, 50) for _ in range(1000)]
    return [
        {"history": generator.choices(kind, k=generator.randint(1, 9)), "item": generator.choice(kind)}
        for kind in kinds
    ]


def train(model: nn.Module, rows: list[dict], out: str, workers: int = 1, slices: int | None = None) -> jl.Run:
    sgd, loss = torch.optim.SGD(model.parameters(), lr=0.3), jl.WholeBatch(in_batch_softmax)
    return jl.fit(model, loss, rows, out=out, optimizer=sgd, batch_size=64, epochs=2, workers=workers, slices=slices)


if __name__ == "__main__":
    print(train(TwoTowers(), made_up_rows(), "runs/two-towers", slices=4).history[-1])
