"""The helper nests around a group's own: packs, finiteness checks, fills and partial results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from adjoint.ir import build, reducers
from adjoint.ir.expr import Expr, Tensor, axis, const, numpy_dtype
from schedules.cpu.config import Blocking, Tiling
from schedules.cpu.placement import Placement
from schedules.cpu.profile import Masking, Profile
from schedules.nests.nest import TIME, Nest, Write
from schedules.nests.partials import collection, partials_of, stores
from schedules.nests.timing import Timing
from schedules.work import Sizes

_CACHE_LINE_PAIR = 128


@dataclass(frozen=True)
class Step:
    """A nest to run. Without a tiling it gets a plain one.

    Where one of the `checks` is NaN, the shortcuts in `nest` do not hold and `exact` runs instead.
    """

    nest: Nest
    tiling: Tiling | None = None
    lanes: int = 1
    checks: tuple[Tensor, ...] = ()
    exact: Nest | None = None
    timing: Timing | None = None  # in a scan
    split: tuple[str, int] | None = None  # (axis, block size), if threads share one step
    masking: Masking = Masking.NONE


@dataclass
class Steps:
    """By depth, the number of block loops outside: what runs before and after the next loop."""

    before: list[list[Step]]
    after: list[list[Step]]
    scratch: dict[Tensor, int] = field(default_factory=dict)  # the depth at which each lives
    sliced: dict[Tensor, set[int]] = field(default_factory=dict)  # dimensions cut to a block
    overwrites: dict[Tensor, Tensor] = field(default_factory=dict)


class StepBuilder:
    """`chunk` numbers the threads' private copies of a result that they all add to."""

    def __init__(self, blocking: Blocking, chunk: Expr, is_scan: bool) -> None:
        self._blocking, self._chunk = blocking, chunk
        self._innermost = len(blocking.levels) + is_scan
        depths = range(self._innermost + 1)
        self.steps = Steps([[] for _ in depths], [[] for _ in depths])
        self._packs: dict[object, Tensor] = {}
        self._timing: Timing | None = None

    def add(
        self,
        profile: Profile,
        tiling: Tiling,
        needed: Sequence[Tensor],
        fresh: frozenset[Tensor],
        timing: Timing | None,
    ) -> None:
        placement, self._timing = Placement(profile, tiling, self._blocking, fresh), timing
        earlier = len(self.steps.before[-1])
        conditions, finite = profile.unmasked(tiling)
        packed = {profile.operands[n].expr: self._pack(n, placement) for n, _ in tiling.packs}
        checks = tuple(
            self._check(profile.operands.index(operand), placement) for operand in finite
        )
        finishing: list[Step] = []
        writes = [self._prepare(n, placement, finishing) for n in range(len(profile.nest.writes))]
        writes = [self._keep_together(write, placement, needed, finishing) for write in writes]
        writes = [self._in_parts(write, placement, finishing) for write in writes]
        fast = tuple(
            replace(w, values=tuple(build.substitute_all(w.values, packed))) for w in writes
        )
        exact = None
        if checks:
            exact = replace(
                profile.exact, writes=(replace(writes[0], values=profile.exact.values),)
            )
        nest = Nest(profile.nest.axes, fast, build.all_of(conditions))
        if tiling.vector and placement.interleaved > 1:
            tiling = tiling.with_tile({tiling.vector: 1})
        lanes = profile.lanes * placement.interleaved
        steps = self.steps.before[-1]
        own = Step(nest, tiling, lanes, checks, exact, None, placement.step_split, profile.masking)
        steps += [own, *finishing]
        steps[earlier:] = [replace(step, timing=timing) for step in steps[earlier:]]
        for n, write in enumerate(profile.nest.writes):
            private = [tensor for tensor in write.tensors if tensor not in needed]
            mixed = len(private) < len(write.tensors) and placement.resumes(n)
            self.steps.scratch.update(
                dict.fromkeys(private, 0 if mixed else placement.result_depth(n))
            )

    def _keep_together(
        self, write: Write, placement: Placement, needed: Sequence[Tensor], finishing: list[Step]
    ) -> Write:
        """The tensors of a write share its index, so all of them are cut to a block, or none."""
        kept = [tensor for tensor in write.tensors if tensor in needed]
        if write.resumes or len(kept) in (0, len(write.tensors)):
            return write
        twins = {tensor: Tensor(tensor.name, tensor.shape, tensor.dtype) for tensor in kept}
        self.steps.scratch.update(dict.fromkeys(twins.values(), self._innermost))
        axes = tuple(a for a in placement.profile.nest.axes if a in write.owned)
        copies = stores(kept, write.index, [twin[write.index] for twin in twins.values()])
        finishing.append(Step(Nest(axes, tuple(copies))))
        return replace(write, tensors=tuple(twins.get(tensor, tensor) for tensor in write.tensors))

    def _in_parts(self, write: Write, placement: Placement, finishing: list[Step]) -> Write:
        """Threads that share a step each reduce their own block of it."""
        if not placement.step_split:
            return write
        (name, size), nest = placement.step_split, placement.profile.nest
        if (along := placement.profile.axes[name]) in write.owned:
            return write
        part = axis("part", along.hi // size + 1)
        kept = [a for a in nest.axes if a in write.owned or a.name == TIME]
        shape, axes = tuple(a.extent for a in (part, *kept)), (*kept, part)
        partials = partials_of(shape, [tensor.dtype for tensor in write.tensors])
        self.steps.scratch.update(dict.fromkeys(partials, self._innermost))
        assert write.reducer
        is_wide = partials[0].dtype != write.values[0].dtype
        reducer = reducers.simple("sum", "float64") if is_wide else write.reducer
        if write.resumes:
            self.steps.before[-1].append(_fill(partials, (part, *kept), axes, reducer.identity))
        collect = collection(replace(write, reducer=reducer), partials, (part, *kept))
        finishing.insert(0, Step(Nest(axes, (replace(collect, resumes=write.resumes),))))
        return replace(write, tensors=partials, index=(along // size, *kept))

    def _helper(self, write: Write, n: int, placement: Placement) -> None:
        """A pass over the elements of operand `n` that are used."""
        operand = placement.profile.operands[n]
        depth, masks = placement.copy_depth(n), placement.profile.masks_on(operand)
        nest = Nest(tuple(operand.coordinates), (write,), build.all_of(masks))
        masking = Masking.NONE if not masks else Masking.TILES if write.reducer else Masking.PATCHY
        self.steps.scratch.update(dict.fromkeys(nest.outputs, depth))
        self.steps.before[depth].append(Step(nest, masking=masking))

    def _pack(self, n: int, placement: Placement) -> Expr:
        operand = placement.profile.operands[n]
        layout = [
            (a % step, const(step)) if within else (a // step, (a.extent + (step - 1)) // step)
            for a, step, within in placement.dimensions(n)
        ]
        positions = tuple(position for position, _ in layout)
        depth = placement.copy_depth(n)
        masks = frozenset(placement.profile.masks_on(operand))
        key = operand.copied, positions, masks, depth == self._innermost and self._timing
        if key not in self._packs:
            tensor = Tensor("pack", tuple(extent for _, extent in layout), operand.expr.dtype)
            self._helper(Write((tensor,), positions, (operand.copied,)), n, placement)
            self._packs[key] = tensor
        return self._packs[key][tuple(build.substitute_all(positions, operand.coordinates))]

    def _check(self, n: int, placement: Placement) -> Tensor:
        """The sum of x * 0, which is NaN exactly if some x is not finite."""
        operand = placement.profile.operands[n]
        dtype = operand.expr.dtype
        flag = Tensor("finite", (), dtype)
        total = Write((flag,), (), (operand.copied * 0,), reducers.simple("sum", dtype))
        self._helper(total, n, placement)
        return flag

    def _turned(self, write: Write, placement: Placement) -> Write:
        owned = (a for a in placement.profile.nest.axes if a in write.owned)
        axes = tuple(sorted(owned, key=lambda a: a.name == placement.tiling.vector))
        rows = tuple(Tensor("rows", tuple(a.extent for a in axes), t.dtype) for t in write.tensors)
        copies = stores(write.tensors, write.index, [tensor[axes] for tensor in rows])
        self.steps.scratch.update(dict.fromkeys(rows, self._innermost - 1))
        self.steps.after[-2].append(Step(Nest(axes, tuple(copies))))
        return replace(write, tensors=rows, index=axes)

    def _prepare(self, n: int, placement: Placement, finishing: list[Step]) -> Write:
        """Write number `n`, with whatever must initialise its memory and collect its result."""
        nest, depth = placement.profile.nest, placement.result_depth(n)
        write = nest.writes[n]
        if placement.is_turned(n):
            return self._turned(write, placement)
        if write.reducer is None or not placement.resumes(n):
            return write
        cover = write.cover or write.index
        spare = sorted(
            (a for a in write.owned if a.is_axis and a not in nest.axes), key=lambda a: a.name
        )
        axes = (*(a for a in nest.axes if a in write.owned), *spare)
        if not placement.is_staged(n):
            self.steps.before[depth].append(
                _fill(write.tensors, cover, axes, write.reducer.identity)
            )
            return replace(write, resumes=True)

        shape, inner, whole = write.tensors[0].shape, write.index, cover
        if write.cover is None:
            inner = whole = tuple(sorted(axes, key=lambda a: a.name == placement.tiling.vector))
            shape = tuple(a.extent for a in inner)
        reducer = (
            reducers.simple("sum", "float64") if placement.profile.long_sums[n] else write.reducer
        )
        shared = placement.is_shared(n)
        if shared:
            # A gap between the threads' copies keeps small ones off each other's cache lines.
            size = Sizes().elements(Tensor("", shape, "")) * numpy_dtype(reducer.dtypes[0]).itemsize
            gap = 1 + -(-_CACHE_LINE_PAIR // max(size, 1)) if size < 8 * _CACHE_LINE_PAIR else 1
            shape = (self._chunk.extent, const(gap), *shape)
            inner, whole = ((self._chunk, const(0), *part) for part in (inner, whole))
        partials = partials_of(shape, reducer.dtypes)
        self.steps.scratch.update(dict.fromkeys(partials, depth))
        chunks = (self._chunk,) if shared else ()
        self.steps.before[depth].append(_fill(partials, whole, chunks + axes, reducer.identity))
        combined = collection(write, partials, whole)
        collect = [combined] if shared else stores(write.tensors, cover, combined.values)
        later = finishing if depth == self._innermost else self.steps.after[depth]
        later.append(Step(Nest(axes + chunks, tuple(collect))))
        return Write(partials, inner, write.values, write.reducer, write.cover and whole, True)


def _fill(
    tensors: Sequence[Tensor], at: tuple[Expr, ...], axes: tuple[Expr, ...], values: Sequence[Expr]
) -> Step:
    return Step(Nest(axes, tuple(stores(tensors, at, values))))
