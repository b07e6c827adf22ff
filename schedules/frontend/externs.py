"""Our own scans and loops for topi's extern operators.

topi's accumulate in the element type, so a float16 sum of ones stops at 2048. They also write
wherever an index points, and drop a NaN from a maximum.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import te, tirx, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from adjoint.cotangent import accumulator
from adjoint.errors import NotDifferentiableError
from adjoint.ir.expr import is_float
from adjoint.rules import cumulative, scatter
from adjoint.running import running

_LONGEST_IN_FLOAT32 = 1024  # terms of a running total
_COLUMNS = 16  # of a scattered row that one thread takes, which is a cache line of float32


class Replacement(NamedTuple):
    result: te.Tensor
    probe: te.Tensor | None = None  # reads what a scatter writes, so that its indices are checked


def replacement_of(op: Any) -> Replacement | None:
    """None for an operator that is not topi's, also if it has the name of one."""
    if isinstance(op, te.ExternOp) and op.name in _KNOWN:
        with contextlib.suppress(NotDifferentiableError):
            return _KNOWN[op.name](op.output(0), *op.input_tensors)
    return None


def _running(
    function: Callable[..., te.Tensor], output: te.Tensor, data: te.Tensor
) -> Replacement | None:
    axis, exclusive = cumulative.options_of(output, function)
    combine, identity = (operator.add, 0) if function is topi.cumsum else (operator.mul, 1)
    if (dtype := str(output.dtype)) == "bool":
        return None
    data = _cast(topi.reshape(data, output.shape) if axis is None else data, dtype)
    start = tirx.const(identity, _total_type(dtype, output.shape[axis or 0]))
    totals = running(
        lambda total, x: combine(total, x.astype(start.ty)),
        start,
        [data],
        axis or 0,
        exclusive=exclusive,
    )
    return Replacement(_cast(totals, dtype))


def _recurrence(output: te.Tensor, factors: te.Tensor, terms: te.Tensor) -> Replacement:
    """That of cumprod's gradient, whose first factor is never used."""

    def used(*i: Any) -> Any:
        return te.if_then_else(i[-1] > 0, factors(*i), tirx.const(0, factors.dtype))

    operands, start = [te.compute(factors.shape, used), terms], tirx.const(0, terms.dtype)
    return Replacement(running(lambda s, a, b: b + a * s, start, operands, -1))


def _total_type(dtype: str, length: Any) -> str:
    is_short = isinstance(length, tirx.IntImm) and length.value <= _LONGEST_IN_FLOAT32
    return _stored(dtype) if is_short or not is_float(dtype) else "float64"


def _scatter_elements(
    output: te.Tensor, data: te.Tensor, indices: te.Tensor, updates: te.Tensor
) -> Replacement:
    axis, mode = scatter.options_of_elements(output)
    (rows, length, columns), steps = _around(data.shape, axis), _around(indices.shape, axis)

    def wrapped(position: Any) -> Any:
        position = position.astype("int64")
        return tirx.Select(position < 0, position + length, position)

    def loops(x: Any, where: Any, new: Any, y: Any) -> None:
        _copy(x, y, rows * length * columns)
        with T.parallel(0, steps[0] * steps[2]) as lane, T.serial(0, steps[1]) as k:
            row, column = lane // steps[2], lane % steps[2]
            source = (row * steps[1] + k) * steps[2] + column
            target = row, wrapped(where[source]), column
            _update(y, target, (rows, length, columns), mode, new[source])

    folded = te.compute((rows, length, columns), lambda *_: 0, data.name)
    flat = topi.reshape(indices, steps)
    probe = te.compute(steps, lambda i, k, j: folded[i, wrapped(flat[i, k, j]), j], output.name)
    return Replacement(_extern(output, [data, indices, updates], loops), probe)


def _scatter_nd(
    output: te.Tensor, data: te.Tensor, indices: te.Tensor, updates: te.Tensor
) -> Replacement:
    mode, rank = scatter.mode_of_nd(output), int(indices.shape[0])
    count, columns = _size(indices.shape[1:]), _size(data.shape[rank:])
    shape = [*data.shape[:rank], columns]

    def loops(x: Any, where: Any, new: Any, y: Any) -> None:
        _copy(x, y, _size(data.shape))
        with T.parallel(0, (columns + _COLUMNS - 1) // _COLUMNS) as lane, T.serial(0, count) as k:
            first = lane * _COLUMNS
            with T.serial(0, tirx.min(columns - first, _COLUMNS)) as j:
                target = [*(where[n * count + k].astype("int64") for n in range(rank)), first + j]
                _update(y, target, shape, mode, new[k * columns + first + j])

    def touched(*u: Any) -> Any:
        at = [indices(n, *u[: indices.ndim - 1]) for n in range(rank)]
        return data(*at, *u[indices.ndim - 1 :]) + updates(*u)

    probe = te.compute([*indices.shape[1:], *data.shape[rank:]], touched, output.name)
    return Replacement(_extern(output, [data, indices, updates], loops), probe)


def _copy(source: Any, target: Any, count: Any) -> None:
    with T.parallel(0, count) as i:
        target[i] = source[i]


def _update(y: Any, target: Sequence[Any], shape: Sequence[Any], mode: str, new: Any) -> None:
    at, inside = tirx.const(0, "int64"), list[Any]()
    for position, extent in zip(target, shape, strict=True):
        at, inside = at * extent + position, [*inside, position >= 0, position < extent]
    with T.If(tirx.all(*inside)), T.Then():
        y[at] = _MODES[mode](y[at], new)


def _extreme(beats: Callable[[Any, Any], Any], old: Any, new: Any) -> Any:
    is_nan = [tirx.isnan(old)] if is_float(str(old.ty)) else []
    return tirx.Select(tirx.any(beats(old, new), *is_nan), old, new)


def _extern(
    output: te.Tensor, inputs: Sequence[te.Tensor], loops: Callable[..., None]
) -> te.Tensor:
    """`loops` see flat buffers, and float32 in place of halves."""

    def body(sources: list[Any], results: list[Any]) -> Any:
        with IRBuilder() as builder:
            with T.seq_scope():
                loops(*map(T.buffer_proxy, (*sources, *results)))
            return builder.get().body  # without the scope's pragma, of which LLVM's side warns

    wide = [_cast(tensor, _stored(str(tensor.dtype))) for tensor in inputs]
    result = te.extern([output.shape], wide, body, name="loops", dtype=_stored(str(output.dtype)))
    return _cast(result, str(output.dtype))


def _stored(dtype: str) -> str:
    return accumulator(dtype) if is_float(dtype) else dtype


def _cast(tensor: te.Tensor, dtype: str) -> te.Tensor:
    if tensor.dtype == dtype:
        return tensor
    return te.compute(tensor.shape, lambda *i: tensor(*i).astype(dtype))


def _size(shape: Sequence[Any]) -> Any:
    return math.prod((extent.astype("int64") for extent in shape), start=tirx.const(1, "int64"))


def _around(shape: Sequence[Any], axis: int) -> list[Any]:
    """The elements before, along and after an axis."""
    return [_size(shape[:axis]), _size(shape[axis : axis + 1]), _size(shape[axis + 1 :])]


_MODES: dict[str, Callable[[Any, Any], Any]] = {
    "update": lambda old, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "mean": lambda old, new: (old + new) / 2,
    "min": functools.partial(_extreme, operator.lt),
    "max": functools.partial(_extreme, operator.gt),
}
_KNOWN: dict[str, Callable[..., Replacement | None]] = {
    "cumsum_generic": functools.partial(_running, topi.cumsum),
    "cumprod_generic": functools.partial(_running, topi.cumprod),
    cumulative.RECURRENCE: _recurrence,
    "scatter_elements.generic": _scatter_elements,
    "scatter_nd.generic": _scatter_nd,
}
