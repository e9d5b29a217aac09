import pytest
import torch
from threads import same_on_any_threads
from torch import nn

import jagline as jl
from jagline.nn._dropout import Dropout, dropout


def kept(seed, shape=(1024, 256), share=0.2, dtype=torch.float32):
    torch.manual_seed(seed)
    return dropout(torch.ones(shape, dtype=dtype), share) != 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients_are_scaled_or_dropped_by_one_mask(dtype):
    values, gradient = torch.randn(300, 70, dtype=dtype).T.requires_grad_(), torch.randn(70, 300, dtype=dtype)
    mask = kept(0, (70, 300))
    torch.manual_seed(0)
    (found := Dropout(0.2)(values)).backward(gradient)
    torch.testing.assert_close(found, values * mask / 0.8)
    torch.testing.assert_close(values.grad, gradient * mask / 0.8)
    assert Dropout(0.2).eval()(values) is values


@pytest.mark.parametrize("share", [0.01, 0.2, 0.5])
def test_elements_are_dropped_independently_of_their_neighbours_and_of_other_draws(share):
    first, second = ((kept(seed, share=share).double() - (1 - share)) / (share * (1 - share)) ** 0.5 for seed in (1, 2))
    pairs = [first, first * second, *(first * first.roll(by, axis) for by in (1, 2, 64) for axis in (0, 1))]
    assert max(abs(each.sum()) / each.numel() ** 0.5 for each in pairs) < 4
    for axis in (0, 1):
        assert first.sum(axis).var() / first.shape[axis] == pytest.approx(1, abs=0.3)


def test_images_keep_their_layout():
    images = torch.ones(2, 8, 5, 5).to(memory_format=torch.channels_last).requires_grad_()
    (found := dropout(images, 0.5)).backward(torch.ones(images.shape))
    assert found.stride() == images.stride() and torch.equal(images.grad, found)


def test_the_mask_does_not_depend_on_the_threads():
    same_on_any_threads(lambda: kept(5))


class Attending(nn.Module):
    def __init__(self, share):
        super().__init__()
        torch.manual_seed(0)
        self.share, self.table, self.head = share, nn.Embedding(9, 8), nn.Linear(8, 1)

    def forward(self, batch):
        vectors = batch["ids"].with_values(self.table(batch["ids"].values))
        pooled = jl.nn.pool(jl.nn.causal_attention(vectors, vectors, vectors, dropout=self.share))
        return self.head(dropout(pooled, self.share))[:, 0]


def test_a_users_model_with_dropout_passes_the_check_of_slices_and_then_drops(tmp_path):
    rows = jl.write(tmp_path / "rows", ({"ids": list(range(row % 7 + 2)), "label": row % 2.0} for row in range(32)))
    job = {"optimizer": torch.optim.SGD, "batch_size": 32, "steps": 1, "slices": 2}
    runs = [jl.fit(Attending(p), nn.BCEWithLogitsLoss(), rows, out=tmp_path / str(p), **job) for p in (0.0, 0.5)]
    assert runs[0].history[-1]["loss"] != pytest.approx(runs[1].history[-1]["loss"], 1e-3)
