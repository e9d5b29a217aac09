"""A stock image classifier, from a DataLoader of (image, label) pairs, with OneCycleLR."""

import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

import jagline as jl


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))


def make_loader(seed: int = 0) -> DataLoader:
    """Made-up images, whose class is the corner that is brighter."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (500,), generator=generator)
    corners = nn.functional.one_hot(labels, 4).view(-1, 1, 2, 2).repeat_interleave(6, 2).repeat_interleave(6, 3)
    images = corners + torch.randn(corners.shape, generator=generator)
    return DataLoader(TensorDataset(images, labels), batch_size=32, shuffle=True, drop_last=True)


def train(model: nn.Module, loader: DataLoader, out: str, workers: int = 1) -> jl.Run:
    sgd, loss = torch.optim.SGD(model.parameters(), momentum=0.9), nn.CrossEntropyLoss()
    cycle = jl.Scheduler(lambda optimizer: OneCycleLR(optimizer, 0.1, epochs=2, steps_per_epoch=len(loader)))
    return jl.fit(model, loss, loader, out=out, optimizer=sgd, schedule=cycle, epochs=2, workers=workers)


if __name__ == "__main__":
    classifier = make_model()
    train(classifier, make_loader(), "runs/images")
    print(jl.evaluate(classifier, make_loader(seed=1), metrics="accuracy"))
