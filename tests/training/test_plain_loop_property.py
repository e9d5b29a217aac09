"""Jobs drawn from ordinary habits, on slices and workers and through a kill, end with the plain loop's weights.

`make test-long` has half of them, and `JAGLINE_JOBS=500` draws more.
"""

import os
import random
from collections import Counter
from functools import partial

import pytest
import torch
import toys
from ported import CLASSES, INPUTS, LABELS, distance, perceptron
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler as schedulers
from torch.utils import data

import jagline as jl

JOBS, EPOCHS = int(os.environ.get("JAGLINE_JOBS", 60)), 2


class Habit(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.steps, self.hidden = kind, 0, None
        self.register_buffer("mean", torch.zeros(8), persistent=False)

    def forward(self, x):
        if self.kind == "counter":
            self.steps += 1
            return x * min(1, self.steps / 6)
        if self.kind == "running mean":
            shifted, self.mean = x - self.mean, 0.9 * self.mean + 0.1 * x.detach().mean(0)
            return shifted
        if self.kind == "hidden state":
            self.hidden = (
                x + (self.hidden.detach() if self.hidden is not None and len(self.hidden) == len(x) else 0) / 2
            )
            return self.hidden
        return x - x.mean(0)


def with_hooks():
    model = perceptron()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[1].register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def partly_frozen():
    model = perceptron(nn.LayerNorm(8))
    model[0].requires_grad_(False)
    return model


class Focal(nn.CrossEntropyLoss):
    def forward(self, input, target):
        losses = super().forward(input, target)
        return (losses * (1 - torch.exp(-losses)) ** 2).mean()


class Margin(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(CLASSES))

    def forward(self, output, target):
        return functional.cross_entropy(output * self.scale, target)


def dice(output, y):
    chances, truth = output.softmax(1), functional.one_hot(y.clamp(min=0), CLASSES)
    return 1 - 2 * (chances * truth).sum() / (chances.square().sum() + truth.sum())


def with_parts(output, y):
    fit = functional.cross_entropy(output, y)
    return {"loss": fit + 0.1 * output.var(0).sum(), "fit": fit}


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= group["lr"] * weight.grad.tanh() / self.steps**0.5


class Alternating(data.Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(60)[:: (-1) ** self.epoch])

    def __len__(self):
        return 60


class Halving(data.DataLoader):
    def __iter__(self):
        return ((x / 2, y) for x, y in super().__iter__())


def halved(rows):
    x, y = data.default_collate(rows)
    return x / 2, y


MODELS = {
    "stateless": perceptron,
    "hooks": with_hooks,
    "partly frozen": partly_frozen,
    **{
        kind: lambda kind=kind: perceptron(Habit(kind))
        for kind in ("counter", "running mean", "hidden state", "centred")
    },
}
LOSSES = {
    "stock": nn.CrossEntropyLoss,
    "weighted": lambda: nn.CrossEntropyLoss(torch.tensor([1.0, 3, 0.5]), label_smoothing=0.1),
    "summed": lambda: nn.CrossEntropyLoss(reduction="sum"),
    "focal": lambda: Focal(reduction="none"),
    "function": lambda: functional.cross_entropy,
    "summing function": lambda: partial(functional.cross_entropy, reduction="sum"),
    "dice": lambda: dice,
    "in-batch": lambda: lambda output, y: functional.cross_entropy(output @ output.T, torch.arange(len(y))),
    "with parameters": Margin,
    "with parts": lambda: with_parts,
}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.02),
    "momentum": partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.01),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.003, eps=1e-2),
    "own": Signs,
}
SCHEDULERS = {  # each with its interval in the plain loop, and what `fit` is told
    "none": None,
    "one cycle": (
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.03, total_steps=12, cycle_momentum=False),
        "step",
        None,
    ),
    "lambda": (lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)), "step", None),
    "cosine": (lambda optimizer: schedulers.CosineAnnealingLR(optimizer, EPOCHS), "epoch", None),
    "steps": (lambda optimizer: schedulers.StepLR(optimizer, 3, 0.5), "step", "step"),
    "exponential": (lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5), "epoch", "epoch"),
    "milestones": (lambda optimizer: schedulers.MultiStepLR(optimizer, [1]), "epoch", None),
}
LOADERS = {
    "in order": lambda rows: data.DataLoader(rows, 11),
    "drop last": lambda rows: data.DataLoader(rows, 13, drop_last=True),
    "generator": lambda rows: data.DataLoader(rows, 12, shuffle=True, generator=torch.Generator().manual_seed(2)),
    "sampler": lambda rows: data.DataLoader(rows, 12, sampler=Alternating()),
    "batch sampler": lambda rows: data.DataLoader(rows, batch_sampler=[list(range(n, 60, 4 + n)) for n in range(5)]),
    "collate": lambda rows: data.DataLoader(rows, 12, collate_fn=halved),
    "subclass": lambda rows: Halving(rows, 12),
}
KINDS = {"model": MODELS, "loss": LOSSES, "optimizer": OPTIMIZERS, "scheduler": SCHEDULERS, "loader": LOADERS}
OFTEN_REFUSED = ("hidden state", "centred", "milestones", "subclass")
CUTS = [{}, {"slices": 2}, {"slices": 3}, {"slices": 5}, {"exact": True}, {"workers": 2}, {"workers": 2, "slices": 3}]


def draw(seed):
    generator = random.Random(seed)
    habits = {
        name: generator.choices(list(kinds), [0.25 if kind in OFTEN_REFUSED else 1 for kind in kinds])[0]
        for name, kinds in KINDS.items()
    }
    more = {"cut": generator.choice(CUTS), "padding": generator.random() < 0.3, "clip": generator.choice([None, 0.5])}
    return habits | more | {"kill": generator.choice([None, None, None, 2, 5, 7])}


def objects_of(job):
    labels = LABELS.where(torch.arange(60) % 11 != 3, -100) if job["padding"] else LABELS
    return MODELS[job["model"]](), LOSSES[job["loss"]](), LOADERS[job["loader"]](data.TensorDataset(INPUTS, labels))


def plain_loop(job):
    (model, loss, loader), (make, every, _) = objects_of(job), SCHEDULERS[job["scheduler"]] or (None,) * 3
    parameters = [*model.parameters(), *(loss.parameters() if isinstance(loss, nn.Module) else ())]
    optimizer = OPTIMIZERS[job["optimizer"]](parameters)
    scheduler = make and make(optimizer)
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            result = loss(model(x), y)
            (result["loss"] if isinstance(result, dict) else result).backward()
            if job["clip"]:
                nn.utils.clip_grad_norm_(parameters, job["clip"])
            optimizer.step()
            if every == "step":
                scheduler.step()
        if every == "epoch":
            scheduler.step()
    return model


def fit(job, folder):
    """With a kill, a worker process dies by SIGKILL, and new objects resume its run."""

    def run(**more):
        model, loss, loader = objects_of(job)
        make, _, every = SCHEDULERS[job["scheduler"]] or (None,) * 3
        options = {"optimizer": OPTIMIZERS[job["optimizer"]], "schedule": make and jl.Scheduler(make, every=every)}
        options |= {"epochs": EPOCHS, "clip": job["clip"], "checkpoint_every": 2, "logging": jl.Logging(progress=False)}
        jl.fit(model, loss, loader, out=folder / "run", **options | job["cut"] | more)
        return model

    if job["kill"] is None:
        return run()

    def kill(event):
        if event.kind == "step" and event.step == job["kill"] + 1:
            toys.kill_once(folder / "killed")

    if "workers" not in job["cut"]:
        return run(callbacks=[kill], recovery=jl.Recovery(max_restarts=1))
    with pytest.raises(jl.WorkerError, match="SIGKILL"):
        run(callbacks=[kill])
    return run(workers=1)


def may_be_refused(job):
    needs_whole_batch = job["model"] in ("hidden state", "centred") and job["cut"]
    return bool(needs_whole_batch) or job["loader"] == "subclass" or job["scheduler"] == "milestones"


@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_drawn_job_has_the_plain_loops_weights_or_is_refused(tmp_path, half):
    counts = Counter()
    for seed in range(half, JOBS, 2):
        job = draw(seed)
        (folder := tmp_path / str(seed)).mkdir()
        try:
            ours = fit(job, folder)
        except jl.WorkerError:
            raise
        except jl.JaglineError as error:
            assert may_be_refused(job), (seed, job, error)
            counts["refused"] += 1
        else:
            assert distance(ours, plain_loop(job)) < 2e-5, (seed, job)
            counts["equal"] += 1
            counts["killed"] += (folder / "killed").exists()
    print(dict(counts))
    assert counts["equal"] >= 2 * counts["refused"] and counts["killed"], counts
