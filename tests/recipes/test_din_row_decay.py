import pytest
import torch
from torch import nn

import jagline as jl

ROWS = [{"ids": ids, "label": float(len(ids) % 2)} for ids in ([0, 0, 1], [0], [2, 0], [], [0, 1], [3])]


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = jl.Embedding(6, 3, std=1.0)

    def forward(self, batch):
        return self.table.sum(batch["ids"]).sum(1)


def step(model, folder, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    store = jl.write(folder / "rows", ROWS)
    jl.fit(model, nn.BCEWithLogitsLoss(), store, out=folder / "run", optimizer=optimizer, batch_size=6, **options)


@pytest.mark.parametrize(("slices", "clip"), [(1, None), (3, None), (3, 0.1)])
def test_each_touched_row_decays_once_whatever_the_slices(tmp_path, slices, clip):
    torch.manual_seed(0)
    model = Summed().double()
    model.table.row_decay = torch.arange(1.0, 7.0) / 8
    plain = model.table.weight.detach().clone().requires_grad_()
    logits = torch.stack([plain[row["ids"]].sum() for row in ROWS])
    loss = nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor([row["label"] for row in ROWS]).double())
    (loss + (model.table.row_decay[:4, None] * plain[:4] ** 2).sum() / 2).backward()
    if clip:
        nn.utils.clip_grad_norm_([plain], clip)

    step(model, tmp_path, slices=slices, clip=clip)

    torch.testing.assert_close(model.table.weight, plain - plain.grad, rtol=0, atol=1e-10)
    assert list(model.table.state_dict()) == ["weight"]


def test_a_decay_of_another_shape_is_refused(tmp_path):
    model = Summed()
    model.table.row_decay = torch.ones(5)
    with pytest.raises(jl.JaglineError, match="table.row_decay needs one number for each of 6 rows"):
        step(model, tmp_path)
