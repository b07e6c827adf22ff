"""What there is to know about a kernel before any knob is set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from adjoint.ir import build
from adjoint.ir.evaluate import can_tabulate, tabulate
from adjoint.ir.expr import Expr, Tensor, is_float, walk
from schedules.cuda.gpu import Gpu
from schedules.cuda.masks import Shortcuts
from schedules.cuda.ragged import has_atomic_form
from schedules.cuda.regroup import all_axes
from schedules.cuda.tile_access import TileAccess
from schedules.fusion.groups import Group
from schedules.nests.nest import Nest, Write
from schedules.work import Sizes, op_cost

SHORT_AXIS = 9
"""Up to this extent an axis may be a window's taps or a stride's phases, and is best unrolled."""

_FREE = ("neg", "fabs", "not", "and", "or")  # modifiers of the instruction that takes them
_LOGIC = ("select", "lt", "le", "eq", "isnan", "max", "min")
_ARGMAX_STEPS = 4

Work = tuple[tuple[tuple[int, ...], float], ...]
"""Instructions, by the axes that they vary along."""


@dataclass(frozen=True, eq=False)
class Output:
    """One write. Axes go by their number in the kernel."""

    write: Write
    access: TileAccess
    kept: tuple[int, ...]  # those in its index
    reduced: tuple[int, ...]
    passed_on: bool  # to a later nest of the kernel
    needed: bool  # outside the kernel

    @property
    def is_atomic(self) -> bool:
        return self.write.cover is not None and has_atomic_form(self.write)


@dataclass(frozen=True, eq=False)
class Part:
    """One nest."""

    shortcuts: Shortcuts
    axes: tuple[int, ...]
    reads: tuple[TileAccess, ...]
    outputs: tuple[Output, ...]
    work: Work
    logic: Work  # the part of it that compares and selects, at half the rate
    phases: dict[tuple[int, ...], float]  # short axes, and the share of their points that count

    def instructions(self, registers: Sequence[int], logic: bool = False) -> float:
        """The arithmetic for one thread's points."""
        work = self.logic if logic else self.work
        return sum(cost * product(registers, axes) for axes, cost in work)


class Profile:
    def __init__(
        self, group: Group, needed: Collection[Tensor], gpu: Gpu, sizes: Sizes, splits: bool = True
    ) -> None:
        """Without `splits`, no reduction is shared out among blocks."""
        self.gpu, self.sizes, self.axes = gpu, sizes, all_axes(group.nests)
        self.names = [a.name for a in self.axes]
        self.extents = [max(sizes.of(a.extent), 1) for a in self.axes]
        self.fixed = [a.extent.is_const for a in self.axes]
        self.internal = frozenset(group.outputs)
        self.rows = self._numbers(group.shared)
        self.parts = [self._part(group, n, needed) for n in range(len(group.nests))]
        self.outputs = [output for part in self.parts for output in part.outputs]
        self.accesses = [read for part in self.parts for read in part.reads]
        self.accesses += [output.access for output in self.outputs]
        self.largest = max(self.accesses, key=lambda a: (a.elements(self.extents), len(a.axes)))

        every = range(len(self.axes))
        tables = [a for a in self.accesses if a.looked_up and a.bytes > gpu.cache_bytes]
        across = {a for table in tables for a in table.axes if a not in table.looked_up}
        self.block_order = sorted(every, key=lambda a: (a in across, abs(self.largest.strides[a])))
        """The axes along which blocks are counted, the fastest first.

        Blocks that touch the same part of the largest tensor run together, and meet in L2. Where
        rows of a large table are looked up, those are the blocks that take the same columns.
        """
        self.serial = {
            a
            for output in self.outputs
            if output.write.cover and not output.is_atomic
            for a in every
            if self.axes[a] not in output.write.owned
        }
        """Axes that one thread walks alone: a scatter that has no atomic form."""
        columns = {a for a in every if a not in self.rows} if len(self.parts) > 1 else set()
        self.looped = {a for o in self.outputs for a in o.reduced} | columns | self.serial
        """Axes that a block walks in steps. Along the others there is a block for each tile."""
        self.splittable = sorted(self.looped - columns - self.serial) if splits else []

        first = self.parts[0]
        alone = all(len(part.axes) < len(first.axes) for part in self.parts[1:])
        self.operands = [read for read in first.reads if read.axes] if alone else []
        """The reads that may go through shared memory."""
        contracted = (a for a in every if all(a in o.reduced for o in first.outputs))
        self.contracted = [a for a in contracted if self.operands and a not in self.serial]

    def _numbers(self, axes: Collection[Expr]) -> tuple[int, ...]:
        return tuple(n for n, a in enumerate(self.axes) if a in axes)

    def _part(self, group: Group, n: int, needed: Collection[Tensor]) -> Part:
        nest, (write, *siblings) = group.nests[n], group.nests[n].writes
        redo = not siblings and not write.cover and write.owned.issuperset(group.shared)
        redo = redo and self.internal.isdisjoint(nest.inputs)
        shortcuts = Shortcuts.of(nest, self.internal, self.sizes, redo)
        nest, axes = shortcuts.nest, self._numbers(nest.axes)
        later = {tensor for other in group.nests[n + 1 :] for tensor in other.inputs}
        outputs = []
        for write in nest.writes:
            kept = self._numbers(write.indexed)
            reduced = tuple(a for a in axes if a not in kept) if write.reducer else ()
            uses = (any(t in users for t in write.tensors) for users in (later, needed))
            access = TileAccess(write.targets[0], self.axes, self.sizes)
            outputs.append(Output(write, access, kept, reduced, *uses))
        reads = tuple(TileAccess(read, self.axes, self.sizes) for read in nest.reads)
        work, logic = (self._work(outputs, cost) for cost in (self._instructions, _logic))
        return Part(shortcuts, axes, reads, tuple(outputs), work, logic, self._phases(nest))

    def _phases(self, nest: Nest) -> dict[tuple[int, ...], float]:
        return {
            self._numbers(c.vars): float(tabulate(c, list(c.vars)).mean())
            for c in build.conjuncts(nest.where)
            if can_tabulate(c) and all(a.hi < SHORT_AXIS // 2 for a in c.vars)
        }

    def _work(self, outputs: Sequence[Output], cost_of: Callable[[Expr], float]) -> Work:
        costs: dict[tuple[int, ...], float] = defaultdict(float)
        values = [value for output in outputs for value in output.write.values]
        order = walk(values)
        added = Counter(arg for e in order if e.op in ("add", "sub") for arg in e.args[:1])
        for output in outputs:
            if reducer := output.write.reducer:
                is_arg = reducer.kind.startswith("arg")
                steps = _ARGMAX_STEPS if is_arg else sum(map(cost_of, walk(reducer.results)))
                costs[tuple(sorted(output.kept + output.reduced))] += steps
                added.update(output.write.values if reducer.kind == "sum" else ())
        for expr in order:
            if not (expr.op == "mul" and added[expr]):
                costs[self._numbers(expr.vars)] += cost_of(expr)
        return tuple((axes, cost) for axes, cost in costs.items() if cost)

    def _instructions(self, expr: Expr) -> float:
        cost = 0.0 if expr.op in _FREE else _logic(expr) or op_cost(expr)
        # The special-function unit does about half of what a CPU's polynomial must.
        cost = cost if cost <= 2 else max(cost / 2, 8)
        wide = expr.dtype == "float64"
        return cost * self.gpu.float32_lanes / self.gpu.float64_lanes if wide else cost


def _logic(expr: Expr) -> float:
    return float(expr.op in _LOGIC and any(is_float(e.dtype) or e.tensors for e in expr.args))


def product(counts: Sequence[int], axes: Iterable[int]) -> int:
    result = 1  # the search calls this so often that math.prod of a generator would show
    for a in axes:
        result *= counts[a]
    return result
