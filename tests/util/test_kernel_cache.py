"""numba's cached kernels load without its compiler."""

import subprocess
import sys

import torch
import toys

import jagline as jl
from jagline.tables._protocols import square_sum


def test_cached_kernels_run_without_setting_up_the_compiler(tmp_path):
    code = "import sys, jagline as jl; next(iter(jl.Loader(sys.argv[1], 4, shuffle=True)))['ids'].padded()"
    code += "; import torch; from jagline.tables._protocols import square_sum; square_sum([torch.ones(3)])"
    store = toys.store(tmp_path / "store", 12)
    next(iter(jl.Loader(store, 4, shuffle=True)))["ids"].padded()
    square_sum([torch.ones(3)])
    command = [sys.executable, "-c", f"{code}; print('numba.np.linalg' in sys.modules)", store.path]
    assert subprocess.check_output(command, text=True) == "False\n"
