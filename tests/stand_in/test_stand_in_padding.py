"""Padded ragged batches under the stand-in device's imitation of CUDA graphs."""

import pytest
from padding_checks import RECIPES, PaddingChecks, check_real_job
from toys import assert_close

NO_NOISE = {"ctr": ["--dropout", 0], "din": ["--item-dropout", 0], "sasrec": ["--dropout", 0, "--item-dropout", 0]}


class TestPadding(PaddingChecks):
    pass


@pytest.mark.long
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_on_real_data_is_replayed_with_the_results_of_ordinary_steps(
    name, real_data, tmp_path, command, device
):
    check_real_job(name, real_data, tmp_path, command, device, *NO_NOISE[name], "--steps", 45, "--eps", 1e-3)
    assert_close(tmp_path / "compile", tmp_path / "no-compile", 1e-4)
