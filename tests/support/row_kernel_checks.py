"""Checks of `RowKernels` against the CPU's kernels and against torch, for whichever kernels and device a test names."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import jagline as jl
from jagline.tables._cpu import CpuKernels
from jagline.tables._local import WholeTensor
from jagline.tables._protocols import SKIP, Bags, RowGradient, UpdateSettings, first_state_value, row_rule_for, rule_for

ROWS = 300
WIDTHS = [1, 5, 16, 131]  # the last needs two tiles
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.1),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.2),
    "adam": lambda weights: torch.optim.Adam(weights, lr=0.1, weight_decay=0.3),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.1, weight_decay=0.3, betas=(0.8, 0.9)),
    "adamax": lambda weights: torch.optim.Adamax(weights, lr=0.1, weight_decay=0.3),
}
ROW_OPTIMIZERS = OPTIMIZERS | {
    "rowwise": lambda weights: jl.RowwiseAdagrad(weights, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.2)
}
DENSE_OPTIMIZERS = OPTIMIZERS | {
    "momentum": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=0.1),
    "nesterov": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, nesterov=True),
    "adagrad with decay": lambda weights: torch.optim.Adagrad(weights, lr=0.1, weight_decay=0.1),
}


def skewed_ids(count, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).zipf(1.2, count) % ROWS)


def on(device, parts):
    return [type(part)(*(item.to(device) if torch.is_tensor(item) else item for item in part)) for part in parts]


def dense(gradient, width):
    rows, values = (tensor.cpu() for tensor in gradient.compact()[:2])
    assert len(rows.unique()) == len(rows)
    return torch.zeros(ROWS, width).index_copy(0, rows, values)


def gradient_parts(width):
    """Plain and pooled lookups, with no ids, one id and many."""
    torch.manual_seed(width)
    parts = []
    for count in (0, 1, 290):
        ids, picks, weights = skewed_ids(count, seed=count), torch.randint(6, (count,)), torch.rand(count)
        unpicked = torch.full((1, width), math.nan)  # as an empty row's gradient is, after a division by its length
        parts.append(RowGradient(ids.int(), torch.randn(count, width)))
        parts.append(RowGradient(ids, torch.cat([torch.randn(6, width), unpicked]), picks, weights))
    return parts


def settings_at(rule, group, step, scale):
    settings = UpdateSettings.of(group, scale)
    return settings if rule.at_step is None else rule.at_step(settings, step)


class KernelChecks:
    """A subclass gives the fixtures `kernels` and `device`."""

    @pytest.mark.parametrize("width", WIDTHS)
    def test_lookups_equal_the_cpus(self, kernels, device, width):
        torch.manual_seed(0)
        table, ids = torch.randn(ROWS, width), skewed_ids(120)
        table[1, 0] = math.nan
        rows = jl.Ragged.from_lengths(ids, [0, 0, 3, 1, 0, 16, *[2] * 50, 0])
        weights, shuffled = torch.rand(120), rows.row_ids[torch.randperm(120)]
        cases = [(ids, None), (ids.int(), None), (ids[:0], None), (ids[:0], Bags(ids[:0], 3, None, None))]
        cases += [(ids, Bags(rows.row_ids, len(rows), factors, rows.offsets)) for factors in (None, weights)]
        cases += [(ids.int(), Bags(shuffled, len(rows), weights, None))]
        for wanted, bags in cases:
            found = kernels.read(table.to(device), wanted.to(device), bags and on(device, [bags])[0])
            torch.testing.assert_close(found.cpu(), CpuKernels().read(table, wanted, bags), equal_nan=True)
        kernels.check_ids()

    @pytest.mark.parametrize("width", WIDTHS)
    def test_merges_equal_a_dense_sum(self, kernels, device, width):
        parts = gradient_parts(width)
        wanted = torch.zeros(ROWS, width)
        for ids, values, picks, weights in parts:
            wanted.index_add_(0, ids, values if picks is None else values[picks] * weights[:, None])
        torch.testing.assert_close(dense(CpuKernels().merge(parts, ROWS), width), wanted)
        merged = kernels.merge(on(device, parts), ROWS)
        torch.testing.assert_close(dense(merged, width), wanted, rtol=1e-5, atol=3e-5)
        assert float(kernels.square_sum(merged)) == pytest.approx(float(dense(merged, width).double().square().sum()))

        slices = [kernels.merge(on(device, [part]), ROWS) for part in parts]
        in_order = CpuKernels().add(on("cpu", [part.compact() for part in slices]), ROWS)
        assert torch.equal(dense(kernels.add(slices, ROWS), width), dense(in_order, width))

    @pytest.mark.parametrize("is_whole", [False, True])
    def test_decay_is_added_to_the_touched_rows_or_to_all(self, kernels, device, is_whole):
        table, decay, parts = torch.randn(ROWS, 16), torch.rand(ROWS), gradient_parts(16)
        merged = kernels.merge(on(device, parts), ROWS)
        is_touched = torch.isin(torch.arange(ROWS), torch.cat([part.rows for part in parts]))
        wanted = dense(merged, 16) + table * (0.3 if is_whole else (decay * is_touched)[:, None]) / 0.5
        found = kernels.decayed(table.to(device), merged, 0.3 if is_whole else decay.to(device), 0.5)
        torch.testing.assert_close(dense(found, 16), wanted)

    def test_only_merges_of_the_same_ids_share_a_search(self, kernels, device):
        ids = skewed_ids(60).to(device)
        for tensors in ([ids], [ids.view(-1)], [ids[:30]], [ids[30:]], [ids[30:], ids], [ids.view(torch.int32)[:30]]):
            parts = [RowGradient(part, torch.randn(len(part), 3, device=device)) for part in tensors]
            wanted = CpuKernels().merge(on("cpu", parts), ROWS)
            torch.testing.assert_close(dense(kernels.merge(parts, ROWS), 3), dense(wanted, 3))

    def test_gradients_of_any_size_are_merged(self, kernels, device):
        ids = torch.tensor([4, 9, 4], device=device)
        for size in (1e-36, 1e-20, 1.0, 1e30):
            values = torch.tensor([[1.0], [3e-2], [0.5]], device=device) * size
            found = kernels.merge([RowGradient(ids, values)], ROWS).compact().values
            torch.testing.assert_close(found.cpu(), torch.tensor([[1.5], [3e-2]]) * size, rtol=1e-6, atol=0)
        for bad in (math.nan, math.inf, -math.inf):
            values = torch.tensor([[1.0], [2.0], [bad]], device=device)
            assert not math.isfinite(kernels.square_sum(kernels.merge([RowGradient(ids, values)], ROWS)))

    @pytest.mark.parametrize("name", ROW_OPTIMIZERS)
    @pytest.mark.parametrize("width", [1, 131])
    def test_touched_rows_move_as_under_torch(self, kernels, device, name, width):
        """The reference is torch's step on the whole table, with untouched rows and their state then put back."""
        torch.manual_seed(0)
        theirs = nn.Parameter(torch.randn(ROWS, width))
        reference = ROW_OPTIMIZERS[name]([theirs])
        (group,) = reference.param_groups
        rule = row_rule_for(reference, group)
        state = [torch.full((ROWS, 1 if rule.by_row else width), first_state_value(group)) for _ in rule.state_names]
        ours = [tensor.detach().to(device, copy=True) for tensor in (theirs, *state)]
        for step in range(1, 4):
            ids = skewed_ids(20, seed=step)
            merged = kernels.merge(on(device, [RowGradient(ids, torch.randn(20, width))]), ROWS)
            poisoned = merged._replace(values=merged.values * math.nan)
            kernels.update(rule, ours, poisoned, settings_at(rule, group, step, SKIP))
            kernels.update(rule, ours, merged, settings_at(rule, group, step, 0.5))

            before = copy.deepcopy(reference.state[theirs]) | {"weight": theirs.detach().clone()}
            theirs.grad = dense(merged, width) * 0.5
            reference.step()
            untouched = ~torch.isin(torch.arange(ROWS), ids)
            for key, tensor in (reference.state[theirs] | {"weight": theirs.detach()}).items():
                if key != "step":
                    tensor[untouched] = before[key][untouched] if key in before else first_state_value(group)
        wanted = [theirs.detach(), *(reference.state[theirs][key] for key in rule.state_names)]
        torch.testing.assert_close([tensor.cpu() for tensor in ours], wanted, rtol=1e-5, atol=1e-5)

    def test_a_table_may_hold_more_than_2_to_the_31_numbers(self, kernels, device):
        """Its last rows start past 2^31 numbers, and its ids are int32. Memory that is never touched costs nothing."""
        rows, width = 2**24 + 8, 128
        table, ids = torch.empty(rows, width, device=device), torch.tensor([rows - 1, 3, rows - 1], device=device).int()
        table[rows - 1], table[3] = 5.0, 7.0
        assert kernels.read(table, ids, None)[:, -1].tolist() == [5, 7, 5]
        assert kernels.read(table, ids, Bags(torch.zeros_like(ids), 1, None, None))[0, -1] == 17
        (group,) = (optimizer := torch.optim.SGD([torch.zeros(1)], lr=1.0)).param_groups
        merged = kernels.merge([RowGradient(ids, torch.ones(3, width, device=device))], rows)
        kernels.update(row_rule_for(optimizer, group), [table], merged, UpdateSettings.of(group))
        assert (table[rows - 1].unique().tolist(), table[3].unique().tolist()) == ([3], [6])


class DeviceKernelChecks(KernelChecks):
    @pytest.mark.parametrize("wrong", [-1, ROWS, 2**40])
    @pytest.mark.parametrize("pooled", [False, True])
    def test_a_wrong_id_reads_as_nan_and_is_named_later(self, kernels, device, wrong, pooled):
        table, ids = torch.ones(ROWS, 3, device=device), torch.tensor([1, wrong, 2], device=device)
        bags = Bags(torch.arange(3, device=device), 3, None, None) if pooled else None
        assert kernels.read(table, ids, bags).isnan().all(1).tolist() == [False, True, False]
        assert kernels.merge([RowGradient(ids, torch.ones(3, 3, device=device))], ROWS).compact().rows.tolist() == [
            1,
            2,
        ]
        with pytest.raises(jl.JaglineError, match=f"id {wrong} is outside an Embedding of {ROWS} rows"):
            kernels.check_ids()

    @pytest.mark.parametrize("name", DENSE_OPTIMIZERS)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_dense_tensors_move_as_under_torch(self, kernels, device, name, dtype):
        torch.manual_seed(0)
        theirs = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((), (3, 700), (0,), (5,))]
        reference = DENSE_OPTIMIZERS[name](theirs)
        (group,) = reference.param_groups
        rule = rule_for(reference, group)
        whole = []
        for line, weight in enumerate(theirs):
            state = [torch.full_like(weight, first_state_value(group)) for _ in rule.state_names]
            whole.append(WholeTensor([tensor.detach().to(device, copy=True) for tensor in (weight, *state)], line))
        for step in range(1, 4):
            for weight in theirs:
                weight.grad = torch.randn_like(weight)
            joined = torch.cat([weight.grad.reshape(-1) for weight in theirs]).to(device)
            for gradients, scale in ((joined * math.nan, SKIP), (joined * 2, 0.5)):
                settings = torch.tensor([settings_at(rule, group, step, scale)] * 4, dtype=torch.float64, device=device)
                kernels.update_whole(rule, whole, gradients, settings)
            reference.step()
        for weight, (ours, _) in zip(theirs, whole, strict=True):
            wanted = [weight.detach(), *(reference.state[weight][key] for key in rule.state_names)]
            tolerance = 1e-5 if dtype == torch.float32 else 1e-12
            torch.testing.assert_close([tensor.cpu() for tensor in ours], wanted, rtol=tolerance, atol=tolerance)


class TritonChecks(DeviceKernelChecks):
    def test_a_merge_does_not_depend_on_the_order_of_its_entries(self, kernels, device):
        torch.manual_seed(0)
        ids, values, order = skewed_ids(600), torch.randn(600, 4) * 10 ** (4 * torch.rand(600, 1)), torch.randperm(600)
        parts = on(device, [RowGradient(ids, values), RowGradient(ids[order], values[order])])
        assert torch.equal(*(dense(kernels.merge([part], ROWS), 4) for part in parts))
