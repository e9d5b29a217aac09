"""Every launch that `TritonKernels` makes compiles for Ampere and Hopper. That needs no GPU."""

import pytest
import torch

from jagline.tables._local import WholeTensor
from jagline.tables._protocols import RULES, Bags, RowGradient

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles(monkeypatch, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from jagline.tables import _triton, _triton_kernels

    compiled = set()

    def compile_instead(kernel, *arguments, grid, warmup, **constants):
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in named.items() if value is None}
        signature = {name: "constexpr" if name in constants else mangle_type(named[name]) for name in kernel.arg_names}
        assert triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32)).asm[
            "cubin"
        ]
        compiled.add(kernel.__name__)

    monkeypatch.setattr(JITFunction, "run", compile_instead)
    kernels, ids, ones = _triton.TritonKernels(torch.device("cpu")), torch.zeros(3, dtype=torch.int64), torch.ones(3)
    settings = torch.zeros(1, 13, dtype=torch.float64)
    for width in (1, 5):
        table = torch.zeros(3, width)
        for bags in (None, Bags(ids, 1, None, torch.tensor([0, 3])), Bags(ids, 1, ones, None)):
            kernels.read(table, ids.int(), bags)
        merged = kernels.merge([RowGradient(ids.int(), table), RowGradient(ids, table, ids, ones)], 3)
        kernels.square_sum(kernels.add([merged, merged], 3))
    for rule in RULES.values():
        tensors = [table] * (1 + len(rule.state_names))
        kernels.update(rule, tensors, merged, settings[0])
        if not rule.by_row:
            kernels.update_whole(rule, [WholeTensor(tensors, 0)], table.view(-1), settings)
    for dtype in (torch.bfloat16, torch.float64):
        kernels.update_whole(RULES["adam"], [WholeTensor([table.to(dtype)] * 3, 0)], table.view(-1).to(dtype), settings)
    assert compiled == {
        name for name, value in vars(_triton_kernels).items() if isinstance(value, JITFunction) and name[0] != "_"
    }
