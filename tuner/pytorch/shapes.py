"""The traces of one kind of call, whose dimensions become symbolic as they are seen to change.

A pattern gives each dimension a number, or the name of a symbol:

    shapes (8, 64), (64,) and then (5, 64), (64,)     ->     ("x_0", 64), (64,)
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true
from tvm import te

from adjoint.ir.expr import Expr, walk
from adjoint.ir.stage import equations_in
from adjoint.ir.tvm.from_te import Importer
from schedules import Program
from tuner.autograd.passes import Pass
from tuner.autograd.tracing import guessing_sizes
from tuner.autograd.training_step import listed_outputs
from tuner.host import private_torch
from tuner.pytorch.sizes import Size, shape_at, value_at

Shapes = tuple[tuple[Size, ...], ...]
Dim = tuple[int, int]
"""A tensor's number and one of its dimensions."""
Symbols = dict[str, list[Dim]]
Formula = Callable[[list[list[Any]]], tuple[list[te.Tensor], Any]]
"""From the tensors' shapes to their placeholders and what the user's function returns."""

_SMALLEST_PLANNED = 16


@dataclass(frozen=True)
class Trace:
    """A formula's graph. It serves the shapes that fit its symbols and its `guards`."""

    forward: Pass
    program: Program
    single: bool  # whether the formula returned a tensor, and not a sequence
    shapes: Shapes
    symbols: Symbols
    guards: Sequence[Expr]  # the comparisons of sizes that the formula made

    @staticmethod
    def of(formula: Formula, shapes: Shapes, symbols: Symbols) -> "Trace":
        extents: list[list[Any]] = [list(shape) for shape in shapes]
        values = {}
        for name, dims in symbols.items():
            var = te.var(name)
            for n, d in dims:
                extents[n][d], values[var] = var, shapes[n][d]
        with guessing_sizes(values) as comparisons:
            inputs, returned = formula(extents)
        forward = Pass(inputs, listed_outputs(returned))
        program, importer = Program.from_te(inputs, forward.outputs), Importer()
        importer.sizes.update({var: program.sizes[var.name] for var in values})
        guards = [importer.expr(comparison, {}) for comparison in comparisons]
        return Trace(forward, program, isinstance(returned, te.Tensor), shapes, symbols, guards)

    def sizes_for(self, shapes: Shapes) -> dict[Expr, Size] | None:
        """None if the shapes do not fit."""
        sizes, wanted = {}, [list(shape) for shape in self.shapes]
        for name, dims in self.symbols.items():
            size = sizes[self.program.sizes[name]] = shapes[dims[0][0]][dims[0][1]]
            for n, d in dims:
                wanted[n][d] = size
        pairs = zip(shapes, wanted, strict=True)
        fits = all(a == b for given, own in pairs for a, b in zip(given, own, strict=True))
        return sizes if fits and all(value_at(guard, sizes) for guard in self.guards) else None

    def may_stray(self, sizes: Mapping[Expr, Size]) -> bool:
        return any(value_at(c.possible, sizes) for c in self.program.checks if not c.reads_data)

    def agrees_with(self, fixed: "Trace") -> bool:
        """Only at a fixed size of 1 does topi broadcast or squeeze a dimension."""
        if (sizes := self.sizes_for(fixed.shapes)) is None:
            return False
        ours, theirs = (
            [shape_at(y.shape, sizes) for y in t.program.outputs] for t in (self, fixed)
        )
        return ours == theirs and not (1 in sizes.values() and self.may_stray(sizes))

    def rounds_a_size(self) -> bool:
        """TVM works out `0.1 * n` in float32, where Python would not lose those digits."""
        nodes = walk(e for stage in equations_in(self.program.stages) for e in stage.values)
        narrow = (e for e in nodes if e.dtype == "float32" and e.vars and not e.tensors)
        rounded = any(not any(var.is_axis for var in expr.vars) for expr in narrow)
        return rounded and any(tensor.dtype == "float64" for tensor in self.program.inputs)


class Traces:
    """`declared` dimensions are symbolic from the start. Those of one name must be equal."""

    def __init__(self, names: Sequence[str], declared: Mapping[Dim, str | None]) -> None:
        self._names, self._declared = names, declared
        self._seen: list[Shapes] = []
        self._traces: dict[object, list[Trace]] = defaultdict(list)

    def serving(self, shapes: Shapes, formula: Formula) -> Trace:
        self._check_names(shapes)
        hints = tuple(tuple(map(private_torch.hint_of, shape)) for shape in shapes)
        dims = [(n, d) for n, shape in enumerate(shapes) for d in range(len(shape))]
        traced = [(n, d) for n, d in dims if not isinstance(shapes[n][d], int)]
        # To hold torch.compile's symbols against a trace that fixes them would pin them down.
        traces, fixed = self._traces[tuple(traced)], None
        for trace in traces:
            if (sizes := trace.sizes_for(shapes)) is None:
                continue
            if any(size < 2 for size in sizes.values()) or trace.may_stray(sizes):
                fixed = fixed or Trace.of(formula, hints, {})  # it raises if the shapes are wrong
                if not trace.agrees_with(fixed):
                    continue
            return trace
        fixed = fixed or Trace.of(formula, hints, {})
        self._seen.append(hints)
        changed = [dim for dim in dims if len({n for n in self._history(dim) if n > 1}) > 1]
        free = [dim for dim in dims if dim in changed + traced or dim in self._declared]
        trace = _Generaliser(formula, fixed, set(changed)).widest(self._symbols(free, shapes))
        trace.sizes_for(shapes)  # under torch.compile, this records what the trace assumes
        traces.append(trace)
        return trace

    def typical_sizes(self, trace: Trace) -> dict[str, int]:
        """What to plan the kernels for."""
        return {
            name: max(*self._history(dims[0]), _SMALLEST_PLANNED)
            for name, dims in trace.symbols.items()
        }

    def _history(self, dim: Dim) -> tuple[int, ...]:
        return tuple(shapes[dim[0]][dim[1]] for shapes in self._seen)

    def _symbols(self, free: Sequence[Dim], shapes: Shapes) -> list[list[Symbols]]:
        """Dimensions that have always been equal. For each such set: apart, if PyTorch or the user
        has told them apart, and then as one symbol."""
        alike: dict[object, list[Symbols]] = {}
        for n, d in free:
            apart, together = alike.setdefault(self._history((n, d)), [{}, {}])
            own = self._declared.get((n, d)) or f"{self._names[n]}_{d}"
            twins = (
                name
                for name, ((m, e), *_) in apart.items()
                if statically_known_true(shapes[m][e] == shapes[n][d])
                and self._declared.keys().isdisjoint([(m, e), (n, d)])
            )
            apart.setdefault(next(twins, own), []).append((n, d))
            together.setdefault(next(iter(apart)), []).append((n, d))
        return [ways if len(ways[0]) > 1 else ways[:1] for ways in alike.values()]

    def _check_names(self, shapes: Shapes) -> None:
        first: dict[str, Dim] = {}
        for (n, d), name in self._declared.items():
            m, e = first.setdefault(name, (n, d)) if name else (n, d)
            if shapes[n][d] != shapes[m][e]:
                raise ValueError(
                    f"{name!r} is {shapes[m][e]} in dimension {e} of {self._names[m]!r}, "
                    f"but {shapes[n][d]} in dimension {d} of {self._names[n]!r}"
                )


class _Generaliser:
    """Finds out by trying which sizes a formula needs as Python numbers."""

    def __init__(self, formula: Formula, fixed: Trace, changed: set[Dim]) -> None:
        self._formula, self._fixed, self._changed = formula, fixed, changed

    def widest(self, choices: Sequence[Sequence[Symbols]]) -> Trace:
        if not choices:
            return self._fixed
        together = {name: dims for ways in choices for name, dims in ways[-1].items()}
        if all(len(ways) == 1 for ways in choices) and (trace := self._tried(together, together)):
            return trace
        best = self._fixed
        for ways in choices:
            traces = [trace for way in ways if (trace := self._tried(best.symbols | way, way))]
            # Sizes that a formula needs to be equal show as reads that may stray.
            best = min(traces, key=lambda trace: len(trace.program.checks), default=best)
        return best

    def _tried(self, symbols: Symbols, new: Symbols) -> Trace | None:
        with contextlib.suppress(Exception):  # the user's code may fail in any way on a symbol
            trace = Trace.of(self._formula, self._fixed.shapes, symbols)
            for dims in (dims for dims in new.values() if self._changed.isdisjoint(dims)):
                # Never seen to change, it may be one that topi broadcasts against a fixed size.
                doubled = [list(shape) for shape in self._fixed.shapes]
                for n, d in dims:
                    doubled[n][d] = 2 * max(doubled[n][d], 1)
                self._formula(doubled)
            return trace if trace.agrees_with(self._fixed) and not trace.rounds_a_size() else None
        return None
