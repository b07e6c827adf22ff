"""Turns a Python loop whose results are stacked back into an axis.

stack([(a * b[r:r + n]).sum() for r in range(7)])  ->  y[r] = sum(a[k] * b[r + k] for k < n)
"""

from collections.abc import Sequence
from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import INDEX, Expr, Tensor, axis, const
from adjoint.ir.scan import axes_over, indices_of
from tuner.dynamo.values import Builder, Value

_FEWEST = 4


class _UnlikeError(Exception):
    pass


def stacked(graph: Builder, parts: Sequence[Value]) -> Value | None:
    """With the parts along a first axis, if they differ only in where they read."""
    if len(parts) < _FEWEST or len({(part.shape, part.dtype) for part in parts}) > 1:
        return None
    roller, axes = _Roller(graph, len(parts)), axes_over(parts[0].shape)
    try:
        element = roller.merged(tuple(part.at(indices_of(axes)) for part in parts))
    except (_UnlikeError, RecursionError):
        return None
    variables = roller.part, *axes
    return Value(
        tuple(a.extent for a in variables),
        element.dtype,
        lambda i: build.substitute(element, dict(zip(variables, i, strict=True))),
    )


class _Roller:
    def __init__(self, graph: Builder, count: int) -> None:
        self._graph, self.part = graph, axis(f"part{len(graph.stages)}", count)
        self._exprs: dict[tuple[Expr, ...], Expr] = {}
        self._tensors: dict[tuple[Tensor, ...], Tensor] = {}

    def merged(self, exprs: tuple[Expr, ...]) -> Expr:
        if exprs not in self._exprs:
            self._exprs[exprs] = exprs[0] if len(set(exprs)) == 1 else self._differing(exprs)
        return self._exprs[exprs]

    def _differing(self, exprs: tuple[Expr, ...]) -> Expr:
        first = exprs[0]
        if len({e.dtype for e in exprs}) > 1:
            raise _UnlikeError
        if first.dtype == INDEX and all((e - first).is_const for e in exprs):
            return first + _counted([(e - first).value for e in exprs], self.part)
        if len({(e.op, len(e.args), e.op == "load" or e.value) for e in exprs}) > 1:
            raise _UnlikeError
        args = list(map(self.merged, zip(*(e.args for e in exprs), strict=True)))
        if first.op == "load" and len({e.value for e in exprs}) > 1:
            return self._batched(tuple(e.value for e in exprs))[self.part, *args]
        return build.rebuild(first, args)

    def _batched(self, tensors: tuple[Tensor, ...]) -> Tensor:
        if tensors not in self._tensors:
            stages = [self._graph.stages[t] for t in tensors if t in self._graph.stages]
            forms = {(s.axes, s.reduce_axes, s.reducer, len(s.outputs)) for s in stages}
            if len(stages) < len(tensors) or len(forms) > 1 or len(stages[0].outputs) > 1:
                raise _UnlikeError
            where, value = map(self.merged, zip(*(s.exprs for s in stages), strict=True))
            whole = replace(tensors[0], shape=(self.part.extent, *tensors[0].shape))
            axes = self.part, *stages[0].axes
            self._graph.add(
                replace(stages[0], outputs=(whole,), axes=axes, values=(value,), where=where)
            )
            self._tensors[tensors] = whole
        return self._tensors[tensors]


def _counted(offsets: Sequence[int], number: Expr) -> Expr:
    """offsets[number], for offsets that nested loops could have made."""
    if len(offsets) == 1:
        return const(0)
    for length in range(len(offsets), 1, -1):
        expected = (offsets[n - n % length] + n % length * offsets[1] for n in range(len(offsets)))
        if len(offsets) % length == 0 and list(expected) == list(offsets):
            return number % length * offsets[1] + _counted(offsets[::length], number // length)
    raise _UnlikeError
