"""Makes an archive of a run of format version 2, which has frozen weights and extra state, and did not finish.

    PYTHONPATH=tests/support python tests/compatibility/frozen_sample.py tests/compatibility/frozen-run.tar.xz

Like the other archives, it is never made again.
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

import adapters
import torch
import toys
from format_samples import _forget_this_machine, _without_owner
from safetensors.torch import save_file

import jagline as jl


def new_model(seed):
    return adapters.Counting(seed, width=16)


def fit(out, seed, **options):
    options |= {"optimizer": torch.optim.Adagrad, "valid": "toys", "validation": jl.Validation(every_steps=2)}
    adapters.fit(model := new_model(seed), "toys", out, device="cpu", **options)
    return model


def tensors_of(model):
    return {name: tensor.detach() for name, tensor in model.named_parameters()} | {"seen": model.seen}


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            toys.store("toys", 48)
            save_file(tensors_of(fit("run", 0, steps=4)), "kept-after-4.safetensors")
            save_file(tensors_of(fit("run", 0)), "kept-after-6.safetensors")
            with contextlib.suppress(toys.Crash):
                fit("unfinished", 0, callbacks=[toys.crash_after(5)])
            _forget_this_machine(Path())
        archive.add(scratch, ".", filter=_without_owner)
