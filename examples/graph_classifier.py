"""A PyTorch Geometric classifier of whole graphs, from PyG's own DataLoader."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

import jagline as jl


class GCN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head = GCNConv(4, 16), nn.Linear(16, 2)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        return self.head(global_mean_pool(self.conv(x, edge_index).relu(), batch))


def make_loader(seed: int = 0) -> DataLoader:
    generator, graphs = torch.Generator().manual_seed(seed), []
    for number in range(200):
        nodes, label = 3 + number % 8, number % 3 % 2
        edges = torch.randint(nodes, (2, 2 * nodes), generator=generator)
        graphs.append(Data(torch.randn(nodes, 4, generator=generator) + label, edges, y=torch.tensor([label])))
    return DataLoader(graphs, batch_size=32, shuffle=True)


def train(model: nn.Module, loader: DataLoader, out: str, workers: int = 1) -> jl.Run:
    return jl.fit(
        model,
        nn.CrossEntropyLoss(),
        loader,
        forward=lambda model, graphs: model(graphs.x, graphs.edge_index, graphs.batch),
        valid=make_loader(seed=1),
        metrics=["logloss", "accuracy"],
        out=out,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.01),
        epochs=3,
        workers=workers,
    )


if __name__ == "__main__":
    print(train(GCN(), make_loader(), "runs/graphs").metrics)
