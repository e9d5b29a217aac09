"""A small program as users write it, run by a plain PyTorch loop and by `fit`. Workers import this module too."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jagline as jl

CLASSES, BATCH = 3, 12
INPUTS = torch.randn(60, 5, generator=torch.Generator().manual_seed(1))
LABELS = INPUTS[:, :CLASSES].argmax(1)
CROSS_ENTROPY = nn.CrossEntropyLoss()
SHARPNESS = 1.0  # tests set this, as a script sets its imported settings


class Sharpened(nn.Module):
    floor = 0.0

    def forward(self, x):
        return x * SHARPNESS + self.floor


def batches(inputs=INPUTS, labels=LABELS, **options):
    return DataLoader(TensorDataset(inputs, labels), BATCH, **options)


def perceptron(*extra, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), *extra, nn.Tanh(), nn.Linear(8, CLASSES))


def descent(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def by_hand(model, loss=CROSS_ENTROPY, data=None, *, optimizer=descent, epochs=1, forward=None):
    optimizer = optimizer(model.parameters()) if callable(optimizer) else optimizer
    for _ in range(epochs):
        for batch in data or batches():
            optimizer.zero_grad()
            (loss(forward(model, batch), batch) if forward else loss(model(batch[0]), batch[1])).backward()
            optimizer.step()
    return model


def by_fit(out, model, loss=CROSS_ENTROPY, data=None, **options):
    jl.fit(
        model,
        loss,
        data or batches(),
        out=out,
        **{"optimizer": descent, "logging": jl.Logging(progress=False)} | options,
    )
    return model


def distance(first, second):
    return max(
        (one - other).abs().max().item() for one, other in zip(first.parameters(), second.parameters(), strict=True)
    )
