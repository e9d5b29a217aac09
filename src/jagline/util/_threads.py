"""Sharing a kernel's rows among torch's own threads.

torch's OpenMP threads spin between its operations, so threads of our own would compete with them for cores. They are
given machine code, since sharing the GIL would cost as much as a second thread saves.
"""

import ctypes
from functools import cache
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_INT64, _INT32 = ir.IntType(64), ir.IntType(32)
_TASK = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_TASK.as_pointer(), cgutils.voidptr_t, _INT32, _INT32])

Team = tuple[int, int, int]  # the address of `GOMP_parallel`, the threads, and the rows


def team_for(rows: int, least: int = 1024) -> Team:
    """As many of torch's threads as can each be given `least` rows."""
    address = gomp_parallel()
    return address, max(1, min(torch.get_num_threads(), rows // least)) if address else 1, rows


def parallel_over_rows(work: Any, *, reorders: bool = False) -> Any:
    """Turn an `inner_kernel`, `work(start, stop, *arguments)`, into a parallel `run(team, arguments)` for kernels.

    `run` divides the team's rows into ranges, and calls `work` on all of them at once. `work` must not raise.
    With `reorders`, its sums may be reordered and fused with products, so that they vectorise.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    work = numba.njit(work, fastmath=reorders and {"reassoc", "contract"}, **options)

    @intrinsic
    def run(typing_context: Any, team: Any, arguments: Any) -> Any:
        inner = types.void(types.int64, types.int64, *arguments)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            compiled = work.get_compile_result(inner)
            context.add_linking_libs([compiled.library])
            address, threads, rows = cgutils.unpack_tuple(builder, values[0])
            fields = [_INT64(0), threads, rows, *cgutils.unpack_tuple(builder, values[1])]
            job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
            task, data = _task(context, builder.module, job.type, compiled), builder.bitcast(job, cgutils.voidptr_t)
            with builder.if_else(builder.icmp_signed(">", threads, _INT64(1))) as (several, one):
                with several:
                    parallel = builder.inttoptr(address, _GOMP_PARALLEL.as_pointer())
                    builder.call(parallel, [task, data, builder.trunc(threads, _INT32), _INT32(0)])
                with one:
                    builder.call(task, [data])

        return types.void(team, arguments), generate

    return run


def _task(context: Any, module: ir.Module, job_type: ir.Type, compiled: Any) -> ir.Function:
    """What each thread runs. OpenMP may give fewer threads than were asked for, so each takes parts while any are left.

    while (part := atomic_increment(job.next_part)) < job.parts:
        work(job.rows * part // job.parts, job.rows * (part + 1) // job.parts, *job.arguments)
    """
    task = ir.Function(module, _TASK, module.get_unique_name("take_parts"))
    task.linkage = "internal"
    entry, take, call, done = (task.append_basic_block(name) for name in ("entry", "take", "call", "done"))
    builder = ir.IRBuilder(entry)
    job = builder.bitcast(task.args[0], job_type)
    next_part, *fields = (cgutils.gep_inbounds(builder, job, 0, field) for field in range(len(job_type.pointee)))
    parts, rows, *arguments = map(builder.load, fields)
    builder.branch(take)

    builder.position_at_end(take)
    part = builder.atomic_rmw("add", next_part, _INT64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", part, parts), call, done)

    builder.position_at_end(call)
    ends = [builder.sdiv(builder.mul(rows, each), parts) for each in (part, builder.add(part, _INT64(1)))]
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, [*ends, *arguments])
    builder.branch(take)

    builder.position_at_end(done)
    builder.ret_void()
    return task


@cache
def gomp_parallel() -> int:
    """The address of `#pragma omp parallel` as GCC compiles it, in the library that torch is linked to, or 0."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0
