"""Ordinary PyTorch that is easy for a training engine to get wrong."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from toys import BCE, Net, adam, assert_close, assert_same_bits, sgd

import jagline as jl
from jagline.cluster._spawning import dumps, torch_settings
from jagline.loading._batches import to_device


class Augmented(list):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": torch.tensor(row["x"]) + torch.randn(3), "ids": row["ids"][: np.random.randint(2, 7)]}


class NoisySgd(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()


def test_random_datasets_a_noisy_optimiser_and_weight_norm_agree_across_workers_and_resumes(tmp_path):
    def fit(name, **options):
        model = Net()
        parametrizations.weight_norm(model.layers[0])
        torch.manual_seed(len(name))  # the caller's generators must not matter
        np.random.seed(len(name))
        data = {"train": Augmented(toys.rows(60)), "valid": Augmented(toys.rows(30, 1)), "token_budget": 40}
        return jl.fit(
            model,
            BCE,
            out=tmp_path / name,
            optimizer=NoisySgd,
            seed=0,
            exact=True,
            validation=jl.Validation(every_steps=3),
            **data,
            **options,
        )

    fit("broken", steps=3, workers=2)
    broken, whole = fit("broken", steps=6), fit("unbroken", steps=6)
    assert_same_bits(*(run.path / "checkpoints" / "step-000000006" for run in (broken, whole)))
    assert [line["valid_loss"] for line in broken.history] == [line["valid_loss"] for line in whole.history]


class Convolution(nn.Conv2d):
    def forward(self, batch):
        return super().forward(batch["image"].to(self.weight.dtype)).sum((1, 2, 3))


@pytest.mark.parametrize("optimizer", [lambda ps: torch.optim.Adam(ps, 0.1, fused=True), torch.optim.NAdam])
def test_a_resume_keeps_the_layout_and_type_of_optimiser_state(tmp_path, optimizer):
    data = [{"image": image, "label": 1.0} for image in torch.randn(8, 3, 4, 4)]
    for name, steps in (("broken", 2), ("broken", 5), ("whole", 5)):
        torch.manual_seed(0)
        model = Convolution(3, 2, 2).double().to(memory_format=torch.channels_last)
        jl.fit(model, BCE, data, out=tmp_path / name, optimizer=optimizer, batch_size=4, steps=steps)
    assert_same_bits(tmp_path / "broken", tmp_path / "whole")


def test_named_losses_do_not_see_a_batch_that_an_earlier_pass_edited(tmp_path, train):
    class Editing(Net):
        def forward(self, batch):
            batch["x"].mul_(2)
            return super().forward(batch)

    for name, loss in (
        ("named", lambda output, batch: {"a": output.square()}),
        ("lone", lambda output, batch: output.square()),
    ):
        jl.fit(Editing(), loss, train, out=tmp_path / name, optimizer=sgd, batch_size=20, slices=3, clip=1.0)
    assert_close(tmp_path / "named", tmp_path / "lone", 1e-6)


def test_a_mistake_in_a_metric_keeps_the_training_before_it(tmp_path, train, valid, capsys):
    options = {"out": tmp_path, "optimizer": adam, "batch_size": 20, "valid": valid, "metrics": "auc"}

    def wrong_on_the_whole_set(outputs, columns):
        return {"AUC" if len(outputs) == 20 else "auc": 1}

    with pytest.raises(jl.JaglineError, match="no score named 'AUC'"):
        jl.fit(Net(), BCE, train, validation=jl.Validation(best="AUC"), **options | {"metrics": wrong_on_the_whole_set})
    assert jl.fit(Net(), BCE, train, **options).metrics["auc"] > 0.5
    assert "resumed from step 6" in capsys.readouterr().err
    assert jl.fit(Net(), BCE, train, **options).finished


def test_a_run_outlives_damage_to_its_best_model(tmp_path, train, valid, capsys):
    options = {
        "out": tmp_path,
        "optimizer": adam,
        "batch_size": 20,
        "valid": valid,
        "metrics": lambda *_: 1,
        "checkpoint_every": 6,
    }
    jl.fit(Net(), BCE, train, epochs=3, **options)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert jl.fit(Net(), BCE, train, epochs=4, **options).step == 24
    err = capsys.readouterr().err
    assert "the best model so far is lost" in err
    assert "resumed from step 18" in err


def test_a_changed_validation_dataset_is_refused(tmp_path, train):
    options = {"out": tmp_path, "optimizer": adam, "batch_size": 20}
    jl.fit(Net(), BCE, train, valid=list(toys.rows(20)), **options)
    with pytest.raises(jl.JaglineError, match="the digest of valid"):
        jl.fit(Net(), BCE, train, valid=list(toys.rows(20, seed=3)), **options)


def test_a_run_can_replace_the_one_that_it_starts_from(tmp_path, train):
    (tmp_path / "notes").write_text("kept")
    run, options = tmp_path / "run", {"optimizer": adam, "batch_size": 20}
    jl.fit(Net(), BCE, train, out=run, attachments=jl.Attachments(files={"notes": tmp_path / "notes"}), **options)
    jl.fit(
        Net(split=True),
        BCE,
        train,
        out=run,
        init=run,
        resume="never",
        attachments=jl.Attachments(files={"notes": run / "notes"}),
        **options,
    )
    assert (run / "notes").read_text() == "kept"
    assert_close(run, jl.fit(Net(), BCE, train, out=tmp_path / "other", init=run / "replaced-1", **options).path, 1e-7)


def test_a_warm_up_that_is_a_share_stretches_with_the_run(tmp_path, train):
    options = {
        "out": tmp_path,
        "optimizer": sgd,
        "batch_size": 20,
        "schedule": jl.Schedule(warmup=0.5),
        "logging": jl.Logging(every=1),
    }
    jl.fit(Net(), BCE, train, steps=2, **options)
    assert [line["lr"] for line in jl.fit(Net(), BCE, train, steps=8, **options).history] == pytest.approx(
        [0.3, 0.3, 0.225] + [0.3] * 5
    )


def test_a_split_of_a_dataset_keeps_its_collate_even_if_that_returns_sparse_tensors(tmp_path):
    class Sparse(list):
        def collate(self, rows):
            return {"x": torch.tensor(rows).to_sparse(), "label": torch.ones(len(rows))}

    class Model(nn.Linear):
        def forward(self, batch):
            return (batch["x"] @ self.weight.T).squeeze()

    part, _ = torch.utils.data.random_split(Sparse([[0.0, 1.0]] * 9), [5, 4])
    assert jl.fit(Model(2, 1), BCE, part, out=tmp_path, optimizer=sgd, batch_size=4).step == 2


@pytest.mark.filterwarnings("ignore:the loss is a bare scalar")
def test_a_function_written_as_torchs_losses_gets_the_target(tmp_path, train):
    for name, loss in (("function", functional.mse_loss), ("module", nn.MSELoss())):
        jl.fit(Net(), loss, train, out=tmp_path / name, optimizer=sgd, batch_size=20)
    assert_close(tmp_path / "function", tmp_path / "module", 1e-6)


def test_a_detached_loss_is_warned_of(tmp_path, train, capsys):
    jl.fit(Net(), lambda output, batch: output.detach(), train, out=tmp_path, optimizer=sgd, batch_size=20)
    assert capsys.readouterr().err.count("depends on no trained parameter") == 1


def test_what_would_fail_later_is_refused_at_the_start(tmp_path, train):
    def fit(model, **options):
        jl.fit(model, BCE, train, out=tmp_path, optimizer=sgd, batch_size=20, **options)

    graph, renormed = Net(), Net()
    graph.register_buffer("edges", torch.eye(3).to_sparse())
    renormed.other = nn.Embedding(3, 3, max_norm=1.0)
    with pytest.raises(jl.JaglineError, match="'edges' could not be saved"):
        fit(graph)
    with pytest.raises(jl.JaglineError, match="other has a max_norm"):
        fit(renormed, workers=2)
    with pytest.raises(jl.JaglineError, match="xpu is not available"):
        fit(Net(), device="xpu")


class Echo(nn.Module):
    def forward(self, batch):
        return batch["logits"]


@pytest.mark.parametrize("one_hot", [False, True])
def test_metrics_follow_a_class_losss_layout(one_hot):
    torch.manual_seed(0)
    logits, classes = torch.randn(20, 3, 3), torch.randint(3, (20, 3))
    labels = functional.one_hot(classes).movedim(-1, 1).float() if one_hot else classes
    rows = [{"logits": row, "label": label} for row, label in zip(logits, labels, strict=True)]
    scores = jl.evaluate(Echo(), rows, loss=nn.CrossEntropyLoss(), metrics=["accuracy", "logloss"])
    assert scores["accuracy"] == pytest.approx((logits.argmax(1) == classes).float().mean().item())
    assert scores["logloss"] == pytest.approx(scores["loss"])


@pytest.mark.parametrize(("name", "kept"), [("referral_auc", 2), ("word_error_rate", 1), ("top5_err", 1), ("mse", 1)])
def test_a_scores_direction_follows_whole_words_of_its_name(tmp_path, train, valid, name, kept):
    values = iter([1, 2])
    run = jl.fit(
        Net(),
        BCE,
        train,
        out=tmp_path,
        optimizer=sgd,
        batch_size=99,
        epochs=2,
        valid=valid,
        metrics=lambda *_: {name: next(values), "none": math.nan},
    )
    assert run.metrics[name] == kept
    assert json.loads((tmp_path / "summary.json").read_text())["metrics"]["none"] is None


def test_several_outputs_in_a_list_are_not_taken_for_rows(train):
    class Heads(nn.Module):
        def forward(self, batch):
            return [batch["x"], batch["label"]]

    with pytest.raises(jl.JaglineError, match="as a tuple"):
        jl.predict(Heads(), train)


def test_views_of_one_tensor_are_sent_once():
    whole = torch.randn(1000, 50)
    payload = dumps(list(whole))
    assert len(payload) < 2 * whole.nbytes
    assert torch.equal(torch.stack(pickle.loads(payload)), whole)


def test_a_back_ends_own_float32_precision_reaches_the_workers():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        apply = pickle.loads(dumps(torch_settings(1)))
        matmul.fp32_precision = before
        apply()
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


def test_a_batch_moves_with_the_objects_in_it():
    class Graph:
        def to(self, device):
            return device.type

    ragged = jl.Ragged.from_lengths(torch.ones(2), [2])
    moved = to_device({"graph": Graph(), "pair": (torch.ones(1), ragged), "text": ["a"]}, torch.device("meta"))
    assert (moved["graph"], moved["text"]) == ("meta", ["a"])
    assert moved["pair"][0].is_meta
    assert moved["pair"][1].offsets.is_meta


def test_a_resume_clears_the_empty_folder_of_a_pruned_checkpoint(tmp_path, train):
    jl.fit(Net(), BCE, train, out=tmp_path, optimizer=adam, batch_size=20, steps=2)
    (tmp_path / "checkpoints" / "step-000000001").mkdir()
    jl.fit(Net(), BCE, train, out=tmp_path, optimizer=adam, batch_size=20, steps=3)
    assert sorted(path.name[-1] for path in (tmp_path / "checkpoints").glob("step-*")) == ["2", "3"]


def test_gradients_left_from_before_fit_are_not_applied(tmp_path, train):
    used, fresh = Net(), Net()
    used(jl.take(train, range(20))).sum().backward()
    for name, model in (("used", used), ("fresh", fresh)):
        jl.fit(model, BCE, train, out=tmp_path / name, optimizer=adam, batch_size=20, steps=2)
    torch.testing.assert_close(used.state_dict(), fresh.state_dict(), rtol=0, atol=0)
