"""The same program for a whole batch: every tensor that depends on it gets one more dimension."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from tvm import te, topi

from adjoint.errors import NotDifferentiableError
from adjoint.gather import Names
from adjoint.ir import build
from adjoint.ir.expr import INDEX, Expr, Tensor
from adjoint.ir.scan import Scan, axes_over, indices_of, without
from adjoint.ir.stage import Stage
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.private import outputs_of
from adjoint.ir.tvm.to_te import Exporter
from adjoint.ir.tvm.walks import producers_first
from adjoint.rules import cumulative, scatter, sorting


class NotBatchableError(Exception):
    """An extern operator has no batched form."""


def batched(
    inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor], mapped: Collection[int], size: Any
) -> tuple[list[te.Tensor], list[te.Tensor]]:
    """The inputs at the positions `mapped`, and all the outputs, gain a first axis of `size`."""
    batcher = _Batcher(size)
    arguments = [batcher.argument(x) if n in mapped else x for n, x in enumerate(inputs)]
    for op in producers_first(outputs, inputs):
        batcher.add(op)
    return arguments, list(map(batcher.leading, outputs))


class _Batcher:
    def __init__(self, size: Any) -> None:
        self._size, self._importer = size, Importer(keep_guards=True)
        self._exporter = Exporter(self._importer, keeps_ranges=True)
        self._extent = build.cast(self._importer.expr(te.placeholder([size]).shape[0], {}), INDEX)
        self._images: dict[Tensor, tuple[Tensor, int]] = {}  # with the place of the batch

    def argument(self, x: te.Tensor) -> te.Tensor:
        whole = te.placeholder([self._size, *x.shape], x.dtype, x.name)
        self._images[self._importer.tensor(x)] = self._importer.tensor(whole), 0
        return whole

    def leading(self, x: te.Tensor) -> te.Tensor:
        return self._importer.te_tensors[self._placed(self._importer.tensor(x), 0)]

    def add(self, op: Any) -> None:
        for node in self._importer.stages(op):
            if self._images.keys().isdisjoint(node.inputs):
                continue
            if isinstance(node, Scan):
                self._exporter.stage(self._scan(node), str(op.tag))
            elif node.equation:
                self._exporter.stage(self._stage(node.equation, 0), str(op.tag))
            else:
                results = _extern(op, list(map(self.leading, op.input_tensors)))
                for tensor, result in zip(node.outputs, results, strict=True):
                    self._images.setdefault(tensor, (self._importer.tensor(result), 0))

    def _image(self, tensor: Tensor, dim: int) -> Tensor:
        image = replace(tensor, shape=_inserted(tensor.shape, dim, self._extent))
        self._images.setdefault(tensor, (image, dim))  # an argument keeps its own
        return image

    def _stage(self, stage: Stage, dim: int) -> Stage:
        batch = Names(stage.axes + stage.reduce_axes).axis("batch", self._extent)

        def widened(expr: Expr) -> Expr | None:
            if expr.op != "load" or expr.value not in self._images:
                return None
            image, place = self._images[expr.value]
            return image[_inserted(expr.args, place, *indices_of([batch]))]

        def rewrite(exprs: Sequence[Expr]) -> list[Expr]:
            return build.transform(exprs, widened)

        whole = replace(stage.rewritten(rewrite), axes=_inserted(stage.axes, dim, batch))
        whole = replace(whole, outputs=tuple(self._image(t, dim) for t in stage.outputs))
        ranges = self._importer.ranges.get(stage.outputs[0], {})
        self._importer.ranges[whole.outputs[0]] = {k: rewrite(ends) for k, ends in ranges.items()}
        return whole

    def _placed(self, tensor: Tensor, dim: int) -> Tensor:
        """With the batch at `dim`, and repeated along it if it does not depend on it."""
        image, place = self._images.get(tensor, (tensor, None))
        if place == dim:
            return image
        copy = replace(tensor, shape=_inserted(tensor.shape, dim, self._extent))
        at = indices_of(axes := axes_over(copy.shape))
        source = without(at, dim) if place is None else _inserted(without(at, dim), place, at[dim])
        self._exporter.stage(Stage((copy,), axes, (image[source],)))
        return copy

    def _scan(self, scan: Scan) -> Scan:
        """Time stays the first dimension."""
        inits = tuple(self._placed(init, 1) for init in scan.inits)
        states = tuple(self._image(state, 1) for state in scan.outputs)
        body, tags = [], {}
        for stage in scan.body:
            varies = stage.outputs[0] in scan.updates or self._images.keys() & set(stage.inputs)
            body.append(self._stage(stage, 1) if varies else stage)
            tags[body[-1].outputs[0]] = scan.tags.get(stage.outputs[0], "")
        updates = tuple(self._images[update][0] for update in scan.updates)
        return Scan(states, inits, updates, tuple(body), tags)


def _inserted(items: Sequence[Expr], dim: int, item: Expr) -> tuple[Expr, ...]:
    return *items[:dim], item, *items[dim:]


def _extern(op: Any, inputs: list[te.Tensor]) -> list[te.Tensor]:
    try:
        results = _EXTERNS[op.name](op.output(0), *inputs)
    except (KeyError, NotDifferentiableError):
        raise NotBatchableError(op.name) from None
    return [results] if isinstance(results, te.Tensor) else list(results)


def _running(function: Callable[..., te.Tensor]) -> Callable[..., te.Tensor]:
    def rule(output: te.Tensor, data: te.Tensor) -> te.Tensor:
        axis, exclusive = cumulative.options_of(output, function)
        data = topi.reshape(data, [data.shape[0], *output.shape]) if axis is None else data
        return function(data, (axis or 0) + 1, str(output.dtype), exclusive)

    return rule


def _sorted(output: te.Tensor, data: te.Tensor) -> Any:
    axis, ascending, results = sorting.order_of(output.op)
    dtype = str(outputs_of(output.op)[-1].dtype)
    if output.op.name == sorting.TOPK:
        k = 0 if output.shape[axis].same_as(data.shape[axis + 1]) else int(output.shape[axis])
        return topi.topk(data, k, axis + 1, results, ascending, dtype)
    if results == "values":
        return topi.sort(data, axis + 1, ascending)
    return topi.argsort(data, None, axis + 1, ascending, dtype)


def _scatter_elements(output: te.Tensor, *operands: te.Tensor) -> te.Tensor:
    axis, mode = scatter.options_of_elements(output)
    return topi.scatter_elements(*operands, axis + 1, mode)


def _scatter_nd(
    output: te.Tensor, data: te.Tensor, indices: te.Tensor, updates: te.Tensor
) -> te.Tensor:
    def with_batch(n: Any, b: Any, *rest: Any) -> Any:
        return te.if_then_else(n == 0, b.astype(indices.dtype), indices(b, te.max(n - 1, 0), *rest))

    shape = indices.shape[1] + 1, indices.shape[0], *list(indices.shape)[2:]
    targets = te.compute(shape, lambda *i: with_batch(*i), "indices")
    return topi.scatter_nd(data, targets, updates, scatter.mode_of_nd(output))


_EXTERNS: dict[str, Callable[..., Any]] = {
    "cumsum_generic": _running(topi.cumsum),
    "cumprod_generic": _running(topi.cumprod),
    cumulative.RECURRENCE: lambda _, factors, terms: cumulative.recurrence(factors, terms),
    **dict.fromkeys([sorting.TOPK, "sort_cpu", "argsort_cpu"], _sorted),
    "scatter_elements.generic": _scatter_elements,
    "scatter_nd.generic": _scatter_nd,
}
