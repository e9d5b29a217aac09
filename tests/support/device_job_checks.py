"""Jobs on a device that the host only queues work for, against the same jobs on the CPU."""

import math
import os
from functools import partial
from unittest import mock

import pytest
import torch
import toys
from safetensors.torch import load_file
from torch import nn, optim
from toys import BCE, Net, adam, assert_close, assert_same_bits, sgd

import jagline as jl
from jagline.training._losses import LossReader


def rowwise(parameters):
    parameters = list(parameters)
    tables = [each for each in parameters if len(each) == toys.IDS]
    dense = {"params": [each for each in parameters if len(each) != toys.IDS], "rowwise": False}
    return jl.RowwiseAdagrad([{"params": tables}, dense], lr=0.1, lr_decay=0.01, eps=1e-3)


OPTIMIZERS = {
    "sgd": sgd,
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.01, eps=1e-3),
    "rowwise": rowwise,
    "adam": partial(optim.Adam, lr=0.02, weight_decay=0.01, eps=1e-4),
    "adamw": partial(optim.AdamW, lr=0.02, eps=1e-4),
    "adamax": partial(optim.Adamax, lr=0.02, eps=1e-4),
}
OTHER_OPTIMIZERS = {
    "rmsprop": partial(optim.RMSprop, lr=0.003, eps=1e-4),
    "all rowwise": partial(jl.RowwiseAdagrad, lr=0.1, eps=1e-3),
    "lbfgs": partial(optim.LBFGS, lr=0.3, max_iter=2),
}


class Mixed(Net):
    """A pooled table with row decay, BatchNorm, and a layer that is never used."""

    def __init__(self, *, split=False):
        super().__init__(noisy=True, split=split)
        self.layers[2] = nn.Identity()  # dropout draws other numbers on a GPU
        self.wide, self.unused = jl.Embedding(toys.IDS, 1, split=split), nn.Linear(2, 2)
        self.wide.row_decay = torch.linspace(0, 0.1, toys.IDS)

    def forward(self, batch):
        return super().forward(batch) + self.wide.sum(batch["ids"], batch["ids"].values / 40).squeeze(1)


def counted_loss(output, batch):
    weights = batch["x"][:, 1].abs()
    return jl.Loss(((output - batch["label"]).square() * weights).sum(), weights.sum())


def named_loss(output, batch):
    chosen = batch["number"] % 29 == 0  # some steps have none
    return {"fit": counted_loss(output, batch), "rare": jl.Loss((output * chosen).sum(), chosen.sum())}


def class_loss(output, batch):
    weight = torch.arange(1.0, 4, device=output.device)
    reader = LossReader(nn.CrossEntropyLoss(weight, ignore_index=2), "y")
    return reader.call(output[:, None] * weight, {"y": batch["number"] % 3})


def among_rows(output, batch):
    jl.log("label", batch["label"])
    return -(output.log_softmax(0) * batch["label"]).mean()


LOSSES = {
    "whole": jl.WholeBatch(among_rows),
    "plain": BCE,
    "counted": counted_loss,
    "named": named_loss,
    "classes": class_loss,
}


def fit_on_host(*arguments, **options):
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        return jl.fit(*arguments, **options | {"device": "cpu"})


def poisoned_at(step, batch, ctx):
    return batch | {"x": batch["x"] * (math.nan if ctx.training and ctx.step == step else 1)}


def optimizer_state(run):
    return load_file(max(run.path.glob("checkpoints/step-*")) / "optimizer.safetensors")


class DeviceJobChecks:
    """A subclass gives the fixture `device`."""

    @pytest.fixture
    def train(self, tmp_path):
        return toys.store(tmp_path / "train", 50)

    @pytest.fixture
    def both(self, tmp_path, train, device):
        def fit(build, loss=BCE, **options):
            options = {"optimizer": OPTIMIZERS["adam"], "batch_size": 20, "steps": 4, "clip": 0.3} | options
            options = {"schedule": jl.Schedule("cosine", warmup=2), "logging": jl.Logging(every=2)} | options
            ours = jl.fit(build(), loss, train, out=tmp_path / "device", device=device, **options)
            return ours, fit_on_host(build(), loss, train, out=tmp_path / "host", **options)

        return fit

    @pytest.mark.parametrize("name", OPTIMIZERS | OTHER_OPTIMIZERS)
    def test_each_optimiser_trains_as_on_the_cpu(self, both, name):
        ours, theirs = both(Mixed, optimizer=(OPTIMIZERS | OTHER_OPTIMIZERS)[name])
        assert_close(ours.path, theirs.path, 2e-5 if name != "lbfgs" else 1e-3)
        for key in ("loss", "gradient_norm", "lr"):
            assert [line[key] for line in ours.history] == pytest.approx([line[key] for line in theirs.history], 1e-3)

    @pytest.mark.parametrize(
        ("name", "slices"), [("counted", 1), ("counted", 2), ("named", 2), ("classes", 2), ("whole", 2)]
    )
    def test_counts_on_the_device_divide_as_on_the_cpu(self, both, name, slices):
        ours, theirs = both(Mixed, LOSSES[name], slices=slices, optimizer=sgd)
        assert_close(ours.path, theirs.path, 2e-5)
        assert ours.history[-1]["loss"] == pytest.approx(theirs.history[-1]["loss"], 1e-4)

    @pytest.mark.parametrize("several", [False, True])
    def test_a_scheduler_hooks_and_several_optimisers_train_as_on_the_cpu(self, both, train, several):
        def optimizer(parameters):
            make = OPTIMIZERS["adam"]
            return [make(parameters[:3]), OPTIMIZERS["momentum"](parameters[3:])] if several else make(parameters)

        cycle = jl.Scheduler(
            partial(optim.lr_scheduler.OneCycleLR, max_lr=0.03, total_steps=5, cycle_momentum=not several)
        )
        hooks = [jl.Unfreeze({"table": 1, "layers.0": 2}), jl.WeightAverage(0.5)]
        ours, theirs = both(Mixed, optimizer=optimizer, schedule=cycle, hooks=hooks, valid=train)
        assert_close(ours.path, theirs.path, 2e-5)

    def test_a_hook_may_clear_the_optimisers_state(self, both):
        def clear(event):
            if event.kind == "step" and event.step == 2:
                event.optimizer.state.clear()

        ours, theirs = both(Mixed, hooks=[clear])
        assert_close(ours.path, theirs.path, 2e-5)

    def test_split_tables_train_as_on_the_cpu(self, both, train):
        ours, theirs = both(partial(Mixed, split=True), slices=2, valid=train, transform=partial(poisoned_at, 1))
        assert_close(ours.path, theirs.path, 2e-5)

    def test_a_non_finite_step_is_skipped_and_named(self, both, capsys):
        ours, theirs = both(Mixed, transform=partial(poisoned_at, 1))
        assert_close(ours.path, theirs.path, 2e-5)  # which shows that Adam did not count it
        assert [line["skipped"] for line in ours.history] == [1, 0]
        rows = ", ".join(map(str, ours.loader().rows_at(1)[:16]))
        assert capsys.readouterr().err.count(f"step 1 has a non-finite loss, on rows {rows}") == 2

    @pytest.mark.parametrize("fault", ["no count", "gradient"])
    def test_a_step_that_the_device_skips_changes_nothing(self, tmp_path, train, device, fault):
        def loss(output, batch):
            if not batch["bad"]:
                return output.square()
            return jl.Loss(output.sum(), output.new_zeros(())) if fault == "no count" else (output * 0).sqrt()

        options = {"optimizer": OPTIMIZERS["adamw"], "batch_size": 20, "device": device, "exact": True, "slices": 1}
        options |= {"transform": lambda batch, ctx: batch | {"bad": ctx.step == 1}}
        one, two = (jl.fit(Mixed(), loss, train, out=tmp_path / str(steps), steps=steps, **options) for steps in (1, 2))
        assert_same_bits(one.path, two.path)
        torch.testing.assert_close(optimizer_state(one), optimizer_state(two), rtol=0, atol=0)
        assert two.history[-1]["skipped"] == 1

    def test_a_run_that_stays_non_finite_fails(self, tmp_path, train, device):
        options = {"optimizer": sgd, "batch_size": 4, "device": device, "recovery": jl.Recovery(max_skipped_steps=2)}
        with pytest.raises(jl.JaglineError, match="step 1 has a non-finite loss.* 2 in a row"):
            jl.fit(Net(), lambda output, batch: output / 0, train, out=tmp_path / "run", steps=3, **options)

    def test_the_float16_loss_scale_backs_off_as_on_the_cpu(self, both):
        def loss(output, batch):
            return output.float() * 30

        ours, theirs = both(Net, loss, precision="float16", steps=6, optimizer=sgd)
        skipped = [[line["skipped"] for line in run.history] for run in (ours, theirs)]
        assert skipped[0] == skipped[1]
        assert 0 < sum(skipped[0]) < 6
        assert_close(ours.path, theirs.path, 0.01)

    def test_callbacks_see_each_step_as_it_ends(self, tmp_path, train, device):
        seen = {"device": [], "host": []}

        def watch(name, event):
            if event.kind == "step":
                weight = event.model.layers[0].weight
                seen[name] += [event.step, event.scores["loss"], weight.sum().item(), weight.grad.norm().item()]
                if event.step == 2:
                    event.stop()

        for name, fit in (("device", partial(jl.fit, device=device)), ("host", fit_on_host)):
            options = {"optimizer": sgd, "batch_size": 20, "clip": 0.1, "callbacks": [partial(watch, name)]}
            assert fit(Net(), BCE, train, out=tmp_path / name, **options).step == 2
        assert seen["device"] == pytest.approx(seen["host"], abs=1e-5)

    def test_an_id_outside_its_table_is_named(self, tmp_path, train, device):
        def shifted(batch, ctx):
            return batch | {"ids": batch["ids"].with_values(batch["ids"].values * 0 + 77)}

        with pytest.raises(jl.JaglineError, match="id 77 is outside an Embedding of 40 rows"):
            jl.fit(
                Net(), BCE, train, out=tmp_path / "run", optimizer=sgd, batch_size=50, device=device, transform=shifted
            )

    def test_a_run_moves_between_the_cpu_and_the_device(self, tmp_path, train, device):
        options = {"optimizer": OPTIMIZERS["adam"], "batch_size": 20}
        for steps, fit in ((2, fit_on_host), (4, partial(jl.fit, device=device)), (6, fit_on_host)):
            fit(Mixed(), BCE, train, out=tmp_path / "moved", steps=steps, **options)
        assert_close(
            tmp_path / "moved", fit_on_host(Mixed(), BCE, train, out=tmp_path / "cpu", steps=6, **options).path, 2e-5
        )

    def test_the_optimiser_can_go_on_by_itself_afterwards(self, tmp_path, train, device):
        model = Net()
        optimizer = adam(model.parameters())
        jl.fit(model, BCE, train, out=tmp_path / "run", optimizer=optimizer, batch_size=25, device=device)
        model.layers(torch.ones(2, 7, device=device)).sum().backward()
        optimizer.step()
        assert [float(optimizer.state[weight]["step"]) for weight in (model.table.weight, model.layers[0].bias)] == [
            2,
            3,
        ]

    def test_an_optimisers_hooks_are_called(self, tmp_path, train, device):
        model, calls = Net(), []
        optimizer = sgd(model.parameters())
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        jl.fit(model, BCE, train, out=tmp_path / "run", optimizer=optimizer, batch_size=25, device=device)
        assert len(calls) == 2
