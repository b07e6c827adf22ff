"""A scan from the function for one step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import te, tirx

from adjoint.arguments import one_tensor
from adjoint.ir import build
from adjoint.ir.expr import INDEX, Expr, Tensor, axis, const
from adjoint.ir.scan import Scan, axes_over, indices_of, viewing
from adjoint.ir.stage import Stage
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.to_te import Exporter
from adjoint.ir.tvm.walks import producers_first

Tensors = Any
"""A tensor, None, or a tuple or list of these."""


def scan(
    step: Callable[..., tuple[Tensors, Tensors]],
    init: Tensors,
    xs: Tensors = None,
    *,
    length: Any = None,
    reverse: bool = False,
    index: bool = False,
    name: str = "scan",
) -> tuple[Tensors, Tensors]:
    """Runs `carry, y = step(carry, x)` for each row x of `xs`. Gives the last carry and the ys.

    length:   the number of steps, if there are no `xs`.
    reverse:  start from the last row. The ys keep the order of the rows.
    index:    also pass the number of the row, as in `step(carry, x, t)`.
    """
    inits, sequences = _leaves(init, "init"), _leaves(xs, "xs")
    if not inits:
        raise ValueError("init is empty: a scan needs a tensor to carry")
    batcher = _Batcher(sequences, length, reverse)
    carries = [batcher.carry(tensor, f"{name}_carry") for tensor in inits]
    arguments = _like(init, iter(carries)), _like(xs, map(batcher.row, sequences))
    returned = step(*arguments, *[batcher.index] * index)
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError("step must return a pair: the new carry, and its output or None")
    carry, y = returned
    finals, ys = batcher.run(name, inits, _leaves(carry, "the carry"), _leaves(y, "step's output"))
    return _like(init, iter(finals)), _like(y, iter(ys))


def _leaves(tensors: Tensors, what: str) -> list[te.Tensor]:
    if isinstance(tensors, tuple | list):
        return [leaf for part in tensors for leaf in _leaves(part, what)]
    return [] if tensors is None else [one_tensor(tensors, what)]


def _like(model: Tensors, leaves: Any) -> Tensors:
    if isinstance(model, tuple | list):
        return (list if isinstance(model, list) else tuple)([_like(m, leaves) for m in model])
    return None if model is None else next(leaves)


class _Batcher:
    """Gives each stage of one step a first axis for all the steps."""

    def __init__(self, sequences: Sequence[te.Tensor], length: Any, reverse: bool) -> None:
        self._importer = importer = Importer(keep_guards=True, scalars=True)
        self._exporter, self._reverse = Exporter(importer), reverse
        if any(x.ndim == 0 for x in sequences):
            raise ValueError("each tensor in xs needs a first dimension, with one row for a step")
        lengths = [importer.tensor(x).shape[0] for x in sequences]
        if length is not None:
            lengths.append(build.cast(importer.expr(tirx.convert(length), {}), INDEX))
        if len(set(lengths)) != 1 or lengths[0].hi < 0:
            raise ValueError(f"xs and length must give one number of steps, not {lengths}")
        self._time = axis("step'", lengths[0])
        (self._step,) = indices_of([self._time])
        self.index, self._marker = te.var("t"), axis("row'", lengths[0])
        importer.sizes[self.index] = self._marker
        self._views: dict[Tensor, Callable[[tuple[Expr, ...]], Expr]] = {}
        self._states: list[Tensor] = []
        self._carried: set[Tensor] = set()

    def _ordered(self, position: Expr) -> Expr:
        return self._time.extent - 1 - position if self._reverse else position

    def carry(self, init: te.Tensor, name: str) -> te.Tensor:
        placeholder = te.placeholder(init.shape, init.dtype, name)
        tensor = self._importer.tensor(placeholder)
        state = replace(tensor, shape=(self._time.extent + 1, *tensor.shape))
        self._views[tensor] = lambda at: state[self._step, *at]
        self._states.append(state)
        self._carried.add(state)
        return placeholder

    def row(self, sequence: te.Tensor) -> te.Tensor:
        placeholder = te.placeholder(list(sequence.shape)[1:], sequence.dtype, sequence.name)
        whole, row = self._importer.tensor(sequence), self._ordered(self._step)
        self._views[self._importer.tensor(placeholder)] = lambda at: whole[row, *at]
        return placeholder

    def run(
        self, name: str, inits: list[te.Tensor], carries: list[te.Tensor], ys: list[te.Tensor]
    ) -> tuple[list[te.Tensor], list[te.Tensor]]:
        importer, export = self._importer, self._exporter.stage
        starts, ends = (list(map(importer.tensor, ts)) for ts in (inits, carries))
        types = [[f"{t.dtype}{list(t.shape)}" for t in ts] for ts in (starts, ends)]
        if types[0] != types[1]:
            raise ValueError(f"step must return a carry like init, {types[0]}, not {types[1]}")
        tags = self._tags(carries + ys)
        for stage in [stage for stage in tags if stage.outputs[0] not in self._carried]:
            export(stage, tags.pop(stage))
        updates = [self._batch(_copy(tensor, f"{name}_next")) for tensor in ends]
        firsts = [_stage(f"{name}_init", (const(1), *t.shape), _broadcast(t)) for t in starts]
        for stage in firsts:
            export(stage)
        states = tuple(replace(state, name=name) for state in self._states)
        names = dict(zip(self._states, states, strict=True))
        initial, updated = (tuple(s.outputs[0] for s in stages) for stages in (firsts, updates))
        tagged = {stage.outputs[0]: tag for stage, tag in tags.items()}
        whole = Scan(tuple(self._states), initial, updated, (*tags, *updates), tagged)
        export(whole.renamed(names))
        # What follows from a new carry reads it from the scan, so its gradient enters there.
        pairs = zip((update.inputs[0] for update in updates), states, strict=True)
        computed = self._carried.difference(names)
        later = {tensor: _next_row(state) for tensor, state in pairs if tensor in computed}
        for stage, tag in tags.items():
            export(viewing(stage.reading(names), later), tag)
        last = self._time.extent
        finals = [_stage(f"{name}_last", s.shape[1:], _rows_from(s, last)) for s in states]
        stacked = [viewing(self._stacked(importer.tensor(y)).reading(names), later) for y in ys]
        return [export(s)[0] for s in finals], [export(s)[0] for s in stacked]

    def _tags(self, results: Sequence[te.Tensor]) -> dict[Stage, str]:
        """The batched stages that depend on the step, in order, with their tags."""
        tags = {}
        for op in producers_first(results):
            for node in self._importer.stages(op):
                stage = node.equation
                counts = stage and any(self._marker in expr.vars for expr in stage.exprs)
                if not counts and self._views.keys().isdisjoint(node.inputs):
                    continue
                if not stage:
                    raise ValueError(
                        f"{op.name!r} is an extern operator or a scan inside a step: "
                        "write it with te.compute, or move it out of the step"
                    )
                tags[self._batch(stage)] = str(op.tag)
        return tags

    def _batch(self, stage: Stage) -> Stage:
        row = {self._marker: self._ordered(self._step)}
        body = viewing(stage, self._views).rewritten(lambda es: build.substitute_all(es, row))
        outputs = tuple(replace(t, shape=(self._time.extent, *t.shape)) for t in stage.outputs)
        for old, new in zip(stage.outputs, outputs, strict=True):
            self._views[old] = _rows_from(new, self._step)
        if not self._carried.isdisjoint(body.inputs):
            self._carried.update(outputs)
        return replace(body, outputs=outputs, axes=(self._time, *stage.axes))

    def _stacked(self, y: Tensor) -> Stage:
        stage, row = self._batch(_copy(y, y.name)), {self._time: self._ordered(self._time)}
        return stage.rewritten(lambda exprs: build.substitute_all(exprs, row))


def _stage(name: str, shape: tuple[Expr, ...], body: Callable[[tuple[Expr, ...]], Expr]) -> Stage:
    value = body(indices_of(axes := axes_over(shape)))
    return Stage((Tensor(name, shape, value.dtype),), axes, (value,))


def _copy(tensor: Tensor, name: str) -> Stage:
    return _stage(name, tensor.shape, tensor.__getitem__)


def _broadcast(tensor: Tensor) -> Callable[[tuple[Expr, ...]], Expr]:
    return lambda at: tensor[at[1:]]


def _next_row(state: Tensor) -> Callable[[tuple[Expr, ...]], Expr]:
    return lambda at: state[at[0] + 1, *at[1:]]


def _rows_from(tensor: Tensor, row: Expr) -> Callable[[tuple[Expr, ...]], Expr]:
    return lambda at: tensor[row, *at]
