"""Each program of `examples/` gives the weights of the loop that it replaces."""

import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from toys import assert_close

import jagline as jl

EXAMPLES = Path(__file__).parents[2] / "examples"
on_one_and_two_workers = pytest.mark.parametrize("workers", [1, 2])


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def epochs_of(loader, epochs):
    """The DataLoader's own batches, in the order of rows that `fit` draws."""
    numbers = [{"row": row} for row in range(len(loader.dataset))]
    order = jl.Loader(numbers, loader.batch_size, shuffle=True, drop_last=loader.drop_last)
    for step in range(epochs * len(loader)):
        yield loader.collate_fn([loader.dataset[row] for row in order.batch_at(step)["row"].tolist()])


def plain_loop(model, optimizer, losses, *, clip=None, scheduler=None):
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


@on_one_and_two_workers
def test_the_image_classifier(tmp_path, workers):
    program = example("image_classifier")
    ours, plain, loader = program.make_model(), program.make_model(), program.make_loader()
    program.train(ours, loader, tmp_path, workers)
    sgd = torch.optim.SGD(plain.parameters(), momentum=0.9)
    cycle = torch.optim.lr_scheduler.OneCycleLR(sgd, 0.1, total_steps=2 * len(loader))
    losses = (nn.functional.cross_entropy(plain(images), labels) for images, labels in epochs_of(loader, 2))
    assert_close(ours, plain_loop(plain, sgd, losses, scheduler=cycle), 1e-5)
    assert jl.evaluate(ours, program.make_loader(1), metrics="accuracy")["accuracy"] > 0.9


@on_one_and_two_workers
def test_the_causal_model(tmp_path, workers, capfd):
    program = example("causal_lm")
    ours, plain, loader = program.make_model(), program.make_model(), program.make_loader()
    run = program.train(ours, loader, tmp_path, workers)
    adamw = torch.optim.AdamW(plain.parameters(), lr=0.003)
    assert_close(ours, plain_loop(plain, adamw, (plain(**batch).loss for batch in epochs_of(loader, 2)), clip=1), 1e-5)
    rows = program.make_loader(1).dataset
    parts = [program.collate(rows[start : start + 16]) for start in range(0, len(rows), 16)]
    by_rows = sum(plain(**part).loss.item() * len(part["labels"]) for part in parts) / len(rows)
    assert run.metrics["loss"] == pytest.approx(by_rows, abs=1e-5)
    assert "warning:" not in capfd.readouterr().err


def test_a_hugging_face_models_hidden_states_are_there_on_workers(tmp_path):
    def forward(model, batch):
        return model(**batch, output_hidden_states=True).hidden_states[1][:, 0]

    def loss(output, batch):
        return (output - 1).square().mean()

    program = example("causal_lm")
    ours, plain, loader = program.make_model(), program.make_model(), program.make_loader()
    jl.fit(ours, loss, loader, forward=forward, out=tmp_path, optimizer=partial(torch.optim.SGD, lr=0.1), workers=2)
    losses = (loss(forward(plain, batch), batch) for batch in epochs_of(loader, 1))
    assert_close(ours, plain_loop(plain, torch.optim.SGD(plain.parameters(), lr=0.1), losses), 1e-5)


@pytest.mark.parametrize(
    ("workers", "slices"),
    [
        (1, 1),
        (1, 3),
        (2, 3),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [(1, 2), (1, 4), (2, 2), (2, 4)]),
    ],
)
def test_the_two_towers(tmp_path, workers, slices):
    program = example("two_towers")
    ours, plain, rows = program.TwoTowers(), program.TwoTowers(), program.made_up_rows()
    program.train(ours, rows, tmp_path, workers, slices)
    batches = map(jl.Loader(rows, 64, shuffle=True).batch_at, range(32))
    losses = (program.in_batch_softmax(plain(batch), batch) for batch in batches)
    assert_close(ours, plain_loop(plain, torch.optim.SGD(plain.parameters(), lr=0.3), losses), 1e-5)


@on_one_and_two_workers
def test_the_graph_classifier(tmp_path, workers):
    program = example("graph_classifier")
    ours, plain, loader = program.GCN(), program.GCN(), program.make_loader()
    assert program.train(ours, loader, tmp_path, workers).metrics["accuracy"] > 0.7
    losses = (nn.functional.cross_entropy(plain(g.x, g.edge_index, g.batch), g.y) for g in epochs_of(loader, 3))
    assert_close(ours, plain_loop(plain, torch.optim.Adam(plain.parameters(), lr=0.01), losses), 1e-5)


def test_a_resume_refuses_other_graphs(tmp_path):
    program = example("graph_classifier")
    program.train(program.GCN(), program.make_loader(), tmp_path)
    with pytest.raises(jl.JaglineError, match="train: the data's rows"):
        program.train(program.GCN(), program.make_loader(seed=2), tmp_path)
