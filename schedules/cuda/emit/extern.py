"""Moves the loops of a `te.extern` onto the GPU.

Its outermost parallel loops are shared out among threads. Whatever else it does runs in one thread.
"""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from schedules.code.function import find_nodes, replace_vars, sequence
from schedules.cuda.gpu import ceil_div

KernelMaker = Callable[[int, int, Callable[[Any], Any]], Any]
"""A kernel from its blocks, their threads, and its body given the number of the thread."""

_THREADS = 128
_MOST_BLOCKS = 1024
_REMEDY = "write it with te.compute, or compile for 'llvm'"


def on_gpu(body: Any, launch: KernelMaker) -> Any:
    for call in find_nodes(body, ir.Call):
        if "call_packed" in call.op.name or "call_cpacked" in call.op.name:
            name = call.args[0].value
            raise ValueError(f"a te.extern calls {name!r}, which a GPU cannot run: {_REMEDY}")
    if any(attr.attr_key == "thread_extent" for attr in find_nodes(body, tirx.AttrStmt)):
        raise ValueError(f"a te.extern binds its own threads: use plain loops, or {_REMEDY}")
    return _launches(body, launch)


def _launches(body: Any, launch: KernelMaker) -> Any:
    statements, host = tirx.stmt_list(body), []
    for n, statement in enumerate(statements):
        if isinstance(statement, tirx.DeclBuffer) or _allocates_memory(statement):
            host.append(statement)
        elif isinstance(statement, tirx.AttrStmt):
            host.append(_launches(statement.body, launch))
        elif not isinstance(statement, tirx.For):
            # It may define a name, which the statements after it need.
            return sequence([*host, _alone(sequence(statements[n:]), launch)])
        elif _has_bounds_from_data(statement) or not _is_parallel(statement):
            host.append(_alone(statement, launch))
        elif statement.kind == tirx.ForKind.PARALLEL:
            host.append(_shared_out(statement, launch))
        else:
            host.append(_serial(statement, _launches(statement.body, launch)))
    return sequence(host)


def _alone(statement: Any, launch: KernelMaker) -> Any:
    return launch(1, 1, lambda _: _in_thread(statement))


def _shared_out(loop: Any, launch: KernelMaker) -> Any:
    known = loop.extent.value if isinstance(loop.extent, tirx.IntImm) else _THREADS * _MOST_BLOCKS
    blocks, dtype = min(ceil_div(max(known, 1), _THREADS), _MOST_BLOCKS), str(loop.loop_var.ty)

    def body(thread: Any) -> Any:
        first, turn = tirx.Cast(dtype, thread), tirx.Var("turn", dtype)
        step = tirx.IntImm(dtype, blocks * _THREADS)
        inner = replace_vars(loop.body, {loop.loop_var: loop.min + first + turn * step})
        turns = tirx.Div(loop.extent - first + step - 1, step)
        return tirx.For(turn, tirx.IntImm(dtype, 0), turns, tirx.ForKind.SERIAL, _in_thread(inner))

    return launch(blocks, _THREADS, body)


def _in_thread(statement: Any) -> Any:
    if any(map(_allocates_memory, find_nodes(statement, tirx.AllocBuffer))):
        raise ValueError(
            "a te.extern allocates global memory where a GPU thread would have to: "
            "allocate it first, or give it the scope 'local'"
        )
    return tvm_ffi.structural_map(statement, (tirx.For, lambda loop: _serial(loop, loop.body)))


def _serial(loop: Any, body: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body, step=loop.step)


def _allocates_memory(statement: Any) -> bool:
    return isinstance(statement, tirx.AllocBuffer) and statement.buffer.scope() == "global"


def _has_bounds_from_data(loop: Any) -> bool:
    return bool(find_nodes([loop.min, loop.extent], ir.TensorLoad))


def _is_parallel(loop: Any) -> bool:
    """Whether this loop is, or one inside it."""
    return any(inner.kind == tirx.ForKind.PARALLEL for inner in find_nodes(loop, tirx.For))
