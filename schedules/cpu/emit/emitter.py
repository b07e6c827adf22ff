"""Vector memory access and library calls on a CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from adjoint.ir import build, index
from adjoint.ir.expr import INDEX, TRUE, Expr, is_float, numpy_dtype
from adjoint.ir.tvm import to_tir
from schedules.code import statements
from schedules.code.statements import lane_of
from schedules.code.values import (
    ONE,
    ZERO,
    ValueEmitter,
    broadcast,
    convert,
    is_true,
    lanes_of,
    prefetch,
    storage_dtype,
)
from schedules.cpu.emit import vector_math
from schedules.cpu.emit.lanes import by_lane, live_lanes, split_mask, stride_of, strided_runs
from schedules.cpu.emit.registers import Registers
from schedules.nests.nest import element_count

LONGEST_SHUFFLED_STRIDE = 4
SHORTEST_TRANSPOSED_RUN = 3


class CpuEmitter(ValueEmitter):
    shares_bases = True

    def __init__(self) -> None:
        super().__init__()
        self._held: set[Any] = set()
        self._registers, self._is_assigning = Registers(), False

    def framed(self, body: Callable[[], Any]) -> list[Any]:
        """LLVM aligns spilled vectors only in a function that has a frame pointer, so ask for it.

        Otherwise some cross a cache line or a page, which can make a kernel four times as slow.
        """
        outer, self._registers = self._registers, Registers()
        emitted, own, self._registers = body(), self._registers, outer
        frame = tirx.call_llvm_intrin("handle", "llvm.frameaddress", tirx.IntImm("int32", 0))
        return [*own.allocations, tirx.Evaluate(prefetch(frame)), emitted]

    def assign(self, pairs: Sequence[tuple[Expr, Expr]]) -> None:
        self._is_assigning = True
        super().assign(pairs)
        self._is_assigning = False
        self._registers.free_all()

    def bind(self, value: Any) -> Any:
        if (dtype := str(value.ty)).startswith("bool"):
            return is_true(self.bind(convert(value, "int8")))
        if isinstance(value, tirx.Var | tirx.IntImm) or value in self._held:
            return value
        if self._is_assigning:
            store, held = self._registers.holding(value, dtype)
            self.statements.append(store)
        else:  # such as a loop's start, which may be read inside the loop
            held = self.in_register(value)
        self._held.add(held)
        return held

    def is_free_to_read(self, cell: Expr) -> bool:
        return self._register_lanes(cell) > 1

    def condition(self, expr: Expr) -> Any:
        return self.bind(self.value(expr))

    def expand(self, expr: Expr) -> Expr | None:
        expanded = vector_math.expand(expr)
        return super().expand(expr) if expanded is None else expanded

    def operation(self, expr: Expr, args: list[Any]) -> Any:
        if expr.op == vector_math.RARELY:
            needed, usual = self.bind(broadcast(args[0], lanes_of(args[2]))), self.bind(args[2])
            mended = tirx.Select(needed, args[1], usual)
            return self.bind(tirx.if_then_else(_seldom(_any(needed)), mended, usual))
        if expr.op == vector_math.FUSED:
            return tirx.call_llvm_pure_intrin(str(args[0].ty), "llvm.fma", *args)
        if expr.op == "any_lane":
            return _any(args[0])
        if (name := expr.op.removeprefix(vector_math.LIBM)) in vector_math.LIBRARY:
            return self._library_call(name, list(map(self.bind, args)))
        if expr.op == "foreign" and args and lanes_of(args[0]) > 1:
            args = list(map(self.bind, args))
            return _join([super(CpuEmitter, self).operation(expr, row) for row in _scalars(args)])
        if expr.op == "sub" and is_float(expr.dtype):
            # Fused into x * s - max(x * s), a product would no longer cancel, and exp overflow.
            args = [
                _fenced(value) if operand.op == "mul" else value
                for operand, value in zip(expr.args, args, strict=True)
            ]
        match expr:
            # As in abs'. LLVM would negate the scalar, and spend a shuffle to spread it again.
            case Expr("select", (_, Expr("neg", (x,)) as negated, same)) if same is x:
                if is_float(x.dtype) and lane_of(x) is None:
                    args[1] = super().operation(negated, [_fenced(args[2])])
        if expr.op == "isnan":
            operand = self.bind(args[0])
            return tirx.Not(tirx.EQ(operand, operand))
        return super().operation(expr, args)

    def _library_call(self, name: str, args: list[Any]) -> Any:
        # TVM's own expansions of these lose digits, so the C library is called directly.
        dtype = str(args[0].ty).partition("x")[0]
        symbol = f"{name}f" if dtype == "float32" else name
        return _join([tirx.call_pure_extern(dtype, symbol, *row) for row in _scalars(args)])

    def _span(self, cell: Expr, start: Expr, count: int) -> tuple[Any, list[Any]]:
        base = convert(self.value(start), INDEX)
        ramp = tirx.Ramp(base, ONE, count) if count > 1 else base
        return self.buffers[cell.value], [ramp]

    def _read(self, cell: Expr, start: Expr, count: int) -> Any:
        return tirx.BufferLoad(*self._span(cell, start, count))

    def _write(self, cell: Expr, start: Expr, value: Any) -> Any:
        buffer, indices = self._span(cell, start, lanes_of(value))
        return tirx.BufferStore(buffer, value, indices)

    def _register_lanes(self, cell: Expr) -> int:
        return _lanes_held(self.buffers[cell.value])

    def load(self, cell: Expr) -> Any:
        lane = lane_of(cell)
        if self._register_lanes(cell) > 1:
            whole = tirx.BufferLoad(self.buffers[cell.value], [ZERO])
            return _lanes(whole, range(cell.args[0].lo, cell.args[0].hi + 1))
        if self._is_gathered(cell):
            return self._gather(cell)
        if lane is None or cell.args[1].equals(0):
            return super().load(cell)
        lanes, (stride, start) = lane.hi + 1, stride_of(cell, lane)
        uniform, varying = split_mask(cell)
        zero = _zeros(cell, lanes)
        if stride == 1 and varying is not TRUE and lanes > 4 and _is_wide(cell):
            # LLVM would split it, and load without a mask a half that nothing uses.
            half = statements.lane(lanes // 2)
            halves = (build.substitute(cell, {lane: half + first}) for first in (0, lanes // 2))
            parts = [broadcast(self.load(part), lanes // 2) for part in halves]
            return tirx.Shuffle(parts, list(range(lanes)))
        if stride == 1 and varying is not TRUE:
            mask = self.bind(self.value(cell.args[1]))
            buffer, indices = self._span(cell, start, lanes)
            value = tirx.op.masked_load(str(zero.ty), buffer, *indices, mask)
            if numpy_dtype(cell.dtype).itemsize < 4:  # most CPUs would load these lane by lane
                inside = (start >= 0) & (start + lanes <= element_count(cell.value.shape))
                value = tirx.if_then_else(
                    self.condition(inside), self._read(cell, start, lanes), value
                )
            return tirx.Select(mask, value, zero)
        if varying is not TRUE or stride is None or abs(stride) > LONGEST_SHUFFLED_STRIDE:
            return _join([self.load(single) for single in by_lane(cell, lane)])
        # Whole vectors that span the elements, the last one moved back to end on them.
        first = min(0, stride * (lanes - 1))
        reach = abs(stride) * (lanes - 1) + 1
        shifts = [min(n, reach - lanes) for n in range(0, reach, lanes)]
        elements = element_count(cell.value.shape)
        branchless = uniform is not TRUE and elements.lo >= reach
        start = build.select(uniform, start, -first) if branchless else start
        pieces = [self._read(cell, start + first + shift, lanes) for shift in shifts]
        spots = [stride * n - first for n in range(lanes)]
        picks = [spot // lanes * lanes + spot - shifts[spot // lanes] for spot in spots]
        value = pieces[0] if stride == 1 else tirx.Shuffle(pieces, picks)
        if branchless:
            return tirx.Select(self.value(uniform), value, zero)
        return value if uniform is TRUE else tirx.if_then_else(self.condition(uniform), value, zero)

    def _is_gathered(self, cell: Expr) -> bool:
        mask, lane = cell.args[1], lane_of(cell)
        if not all(extent.is_const for extent in cell.value.shape) or mask.equals(0):
            return False
        if lane is None:
            return mask is not TRUE
        parts = (*index.terms(cell.args[0])[0], *build.conjuncts(mask))
        return any(lane in part.vars and part.tensors for part in parts)

    def _gather(self, cell: Expr) -> Any:
        """Without a branch: where the mask fails, the first element is read and dropped."""
        position, mask = cell.args
        lane = lane_of(cell)
        safe = convert(self.value(build.select(mask, position, 0)), INDEX)
        safe = self.bind(broadcast(safe, 1 if lane is None else lane.hi + 1))
        value = _join([tirx.BufferLoad(self.buffers[cell.value], at) for at in _scalars([safe])])
        zero = _zeros(cell, lanes_of(value))
        return value if mask is TRUE else tirx.Select(self.value(mask), value, zero)

    def preload(self, cells: list[Expr]) -> None:
        for run in strided_runs([cell for cell in cells if cell.dtype != "bool"]):
            lanes, width = run.lanes, len(run.cells)
            if run.uniform is not TRUE or abs(run.stride) <= LONGEST_SHUFFLED_STRIDE:
                continue
            if width >= SHORTEST_TRANSPOSED_RUN:
                rows = [_zeros(run.cells[0], lanes)] * lanes
                copies, widened = -(-lanes // width), [n % width for n in range(lanes)]
                for n in run.live:
                    row = self.bind(self._read(run.cells[0], run.start + run.stride * n, width))
                    rows[n] = self.bind(tirx.Shuffle([row] * copies, widened))
                for cell, column in zip(run.cells, self._transpose(rows), strict=False):
                    self.remember(cell, column)

    def store_all(self, pairs: Sequence[tuple[Expr, Any]]) -> None:
        values = dict(pairs)
        for run in strided_runs(list(values)):
            first, width = run.cells[0], len(run.cells)
            interleaved = run.stride == width <= LONGEST_SHUFFLED_STRIDE
            if not interleaved and width < SHORTEST_TRANSPOSED_RUN:
                continue
            columns = [self.bind(broadcast(values.pop(cell), run.lanes)) for cell in run.cells]
            if interleaved:
                picks = [column * run.lanes + n for n in run.live for column in range(width)]
                stores = {run.live[0]: tirx.Shuffle(columns, picks)}
            else:
                rows = self._transpose(columns + columns[-1:] * (run.lanes - width))
                stores = {n: _lanes(rows[n], range(width)) for n in run.live}
            writes = [self._write(first, run.start + run.stride * n, v) for n, v in stores.items()]
            self.emit_if(run.uniform, tirx.stmt_seq(*writes))
        super().store_all(list(values.items()))

    def store(self, cell: Expr, value: Any) -> None:
        lane = lane_of(cell)
        if (lanes := self._register_lanes(cell)) > 1:
            if 1 < lanes_of(value) < lanes:
                value = tirx.Shuffle(
                    [self.bind(value)] * (lanes // lanes_of(value)), list(range(lanes))
                )
            self.statements.append(
                tirx.BufferStore(self.buffers[cell.value], broadcast(value, lanes), [ZERO])
            )
            return
        if lane is None:
            super().store(cell, value)
            return
        lanes, (stride, start) = lane.hi + 1, stride_of(cell, lane)
        uniform, varying = split_mask(cell)
        value = broadcast(value, lanes)
        if stride == 1 and (live := live_lanes(varying, lane)):
            # For a tail, a narrow store is much faster than a masked one on some CPUs.
            self.emit_if(uniform, self._write(cell, start + live[0], _lanes(value, live)))
        elif stride == 1:
            buffer, indices = self._span(cell, start, lanes)
            mask = self.value(cell.args[1])
            self.statements.append(
                tirx.Evaluate(tirx.op.masked_store(buffer, value, *indices, mask))
            )
        else:
            value = self.bind(value)
            for n, single in enumerate(by_lane(cell, lane)):
                super().store(single, _lanes(value, [n]))

    def _transpose(self, rows: list[Any]) -> list[Any]:
        """A square of vectors, by swapping off-diagonal blocks of halving size."""
        lanes = len(rows)
        block = lanes // 2
        while block:
            low = [n if not n & block else lanes + n - block for n in range(lanes)]
            for n in (n for n in range(lanes) if not n & block):
                pair = [rows[n], rows[n + block]]
                rows[n] = self.bind(tirx.Shuffle(pair, low))
                rows[n + block] = self.bind(tirx.Shuffle(pair, [pick + block for pick in low]))
            block //= 2
        return rows


@functools.lru_cache(maxsize=256)
def _lanes_held(buffer: Any) -> int:
    return int(buffer.dtype.lanes)


def _any(lanes: Any) -> Any:
    if lanes_of(lanes) == 1:
        return lanes
    return tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", lanes)


def _seldom(condition: Any) -> Any:
    """Registers are then saved for a call only where it is made."""
    return tirx.call_llvm_pure_intrin("bool", "llvm.expect", condition, tirx.IntImm("bool", 0))


def _fenced(value: Any) -> Any:
    """`value`, hidden from LLVM's algebra."""
    return tirx.call_llvm_pure_intrin(str(value.ty), "llvm.arithmetic.fence", value)


def _is_wide(cell: Expr) -> bool:
    return numpy_dtype(cell.dtype).itemsize == 8


def _zeros(cell: Expr, lanes: int) -> Any:
    return broadcast(to_tir.constant(0, storage_dtype(cell.dtype)), lanes)


def _lanes(vector: Any, picks: Sequence[int]) -> Any:
    return (
        vector
        if list(picks) == list(range(lanes_of(vector)))
        else tirx.Shuffle([vector], list(picks))
    )


def _scalars(vectors: list[Any]) -> list[list[Any]]:
    return [[_lanes(vector, [n]) for vector in vectors] for n in range(lanes_of(vectors[0]))]


def _join(scalars: list[Any]) -> Any:
    return scalars[0] if len(scalars) == 1 else tirx.Shuffle(scalars, list(range(len(scalars))))
