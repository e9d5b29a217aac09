"""A model of 300 kB that is frozen but for a low-rank adapter and a head. Workers import this module too."""

import os
import sys
from pathlib import Path

import torch
import toys
from launched import free_port
from torch import nn

import jagline as jl


class Adapted(nn.Module):
    """With `seed=None` its first weights differ each time, as those of an unseeded script do."""

    def __init__(self, seed=0, *, width=128, split=False):
        super().__init__()
        torch.seed() if seed is None else torch.manual_seed(seed)
        self.table = jl.Embedding(toys.IDS, width - 3, split=split)
        self.base = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())))
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)
        self.head = nn.Linear(width, 1)

    def forward(self, batch):
        inputs = torch.cat([jl.nn.pool(self.table(batch["ids"])), batch["x"]], 1)
        return self.head(self.base(inputs) + self.up(self.down(inputs))).squeeze(1)


class Counting(Adapted):
    """Its output depends on extra state, which grows."""

    def __init__(self, seed=0, **options):
        super().__init__(seed, **options)
        self.calls, self.seen, self.note = 0, torch.zeros(0), ("é", {1: b"\0"}, float("inf"))

    def forward(self, batch):
        if self.training:
            self.calls, self.seen = self.calls + 1, torch.cat([self.seen, self.head.bias.detach()])
        return super().forward(batch) + 0.1 * self.calls + self.seen.sum()

    def get_extra_state(self):
        return {"calls": self.calls, "seen": self.seen, "note": self.note}

    def set_extra_state(self, state):
        self.calls, self.seen, self.note = state["calls"], state["seen"], state["note"]


def fit(model, train, out, **options):
    usual = {"optimizer": toys.adam, "batch_size": 16, "steps": 6, "checkpoint_every": 2}
    return jl.fit(model, toys.BCE, train, out=out, **usual | options)


def loaded(run, **options):
    jl.Run(run).load_weights(model := Adapted(None), **options)
    return model


def members(train, out, kind="Adapted", **options):
    """For `run_together`: two processes of a launched job, each of which checks the model that it is handed back."""
    code = f"""
import adapters, toys, jagline as jl
cluster = jl.Cluster(role="worker", address="127.0.0.1:{free_port()}")
model = adapters.{kind}(None)
run = adapters.fit(model, {str(train)!r}, {str(out)!r}, workers=2, cluster=cluster, **{options})
assert all(tensor.equal(toys.weights(run.path)[name]) for name, tensor in model.named_parameters())
"""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return [([sys.executable, "-c", code], {"env": os.environ | {"PYTHONPATH": paths}})] * 2
