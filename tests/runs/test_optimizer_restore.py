"""A checkpoint's optimiser state is loaded into the tensors and the groups that the optimiser has."""

import pytest
import torch
import toys

import jagline as jl
from jagline.runs._checkpoints import Checkpoints


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.1)


def trained(train, out, make, **model):
    model = toys.Net(**model)
    optimizer = make(model.parameters())
    jl.fit(model, toys.BCE, train, out=out, optimizer=optimizer, batch_size=16, steps=3)
    return optimizer, Checkpoints(out).newest_whole()


@pytest.mark.parametrize("make", [adagrad, toys.adam])
def test_the_state_and_the_settings_arrive_in_the_same_groups(tmp_path, train, make):
    wanted, checkpoint = trained(train, tmp_path, make)
    optimizer = make(toys.Net().parameters())
    groups, group = optimizer.param_groups, optimizer.param_groups[0]
    group["lr"] = 7
    checkpoint.restore_optimizer(optimizer)
    assert optimizer.param_groups is groups and groups[0] is group and group["lr"] == wanted.param_groups[0]["lr"]
    torch.testing.assert_close(optimizer.state_dict()["state"], wanted.state_dict()["state"], rtol=0, atol=0)


def test_a_resume_fills_the_state_that_exists(tmp_path, train):
    trained(train, tmp_path, adagrad)
    model = toys.Net()
    optimizer = adagrad(model.parameters())
    before = optimizer.state[model.layers[0].weight]["sum"]
    jl.fit(model, toys.BCE, train, out=tmp_path, optimizer=optimizer, batch_size=16, steps=4)
    assert optimizer.state[model.layers[0].weight]["sum"].data_ptr() == before.data_ptr() and before.all()


def test_entries_that_start_as_one_tensor_are_loaded_apart(tmp_path, train):
    wanted, checkpoint = trained(train, tmp_path, toys.adam)
    optimizer = toys.adam(toys.Net().parameters())
    for parameter in optimizer.param_groups[0]["params"]:
        optimizer.state[parameter] = dict.fromkeys(("exp_avg", "exp_avg_sq"), torch.zeros_like(parameter))
    checkpoint.restore_optimizer(optimizer)
    torch.testing.assert_close(optimizer.state_dict()["state"], wanted.state_dict()["state"], rtol=0, atol=0)


def test_a_split_table_is_passed_over_without_its_owners(tmp_path, train):
    wanted, checkpoint = trained(train, tmp_path, toys.adam, split=True)
    optimizer = toys.adam(toys.Net(split=True).parameters())
    checkpoint.restore_optimizer(optimizer)
    dense = {index: state for index, state in wanted.state_dict()["state"].items() if index}
    torch.testing.assert_close(optimizer.state_dict()["state"], dense, rtol=0, atol=0)
