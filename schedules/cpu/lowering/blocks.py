"""Runs a group of nests block by block, on threads, with scratch shrunk to one block."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, const, node
from schedules.code.statements import Allocate, Grid, If, Let, Loop, Statement, cell
from schedules.code.stepping import stepped
from schedules.cpu.config import Blocking, CpuConfig, Tiling
from schedules.cpu.lowering.gaps import with_gaps
from schedules.cpu.lowering.helper_nests import Step, StepBuilder, Steps
from schedules.cpu.lowering.plain import plain_blocking, plain_tiling
from schedules.cpu.lowering.tiles import tiled
from schedules.cpu.overwriting import overwrites
from schedules.cpu.placement import fresh_tensors
from schedules.cpu.profile import Masking, Profile, natural_lanes
from schedules.fusion.axes import split_divided, walk_forwards
from schedules.fusion.scans.sweep import Sweep
from schedules.machine import Machine
from schedules.nests.nest import TIME, Nest, Rewrite, element_count
from schedules.nests.timing import Rings


def lower_blocks(
    profiles: Sequence[Profile],
    needed: Sequence[Tensor],
    config: CpuConfig,
    machine: Machine,
    sweep: Sweep | None = None,
) -> Statement:
    lowering = _Lowering(profiles[0], config.blocking, machine, sweep)
    builder = StepBuilder(config.blocking, lowering.chunk, sweep is not None)
    nests = [profile.nest for profile in profiles]
    for n, (profile, tiling) in enumerate(zip(profiles, config.tilings, strict=True)):
        timing = sweep.timings[n] if sweep else None
        builder.add(profile, tiling, needed, fresh_tensors(nests, n), timing)
    builder.steps.overwrites = {} if sweep else overwrites(nests, needed)
    return lowering.depth(0, _in_rings(builder.steps, sweep) if sweep else builder.steps, TRUE)


def _in_rings(steps: Steps, sweep: Sweep) -> Steps:
    """Moves the level of time into the innermost block, whose scratch keeps only a few rows."""
    (*before, timed), innermost = steps.before, len(steps.before) - 2
    lengths = {tensor: (0, length) for tensor, length in sweep.rings}
    for step in timed:
        for target in (t for t in step.nest.targets if t.value not in sweep.outputs):
            rows = [n for n, at in enumerate(target.args) if at.is_axis and at.name == TIME]
            if rows and steps.scratch.get(target.value, 0) > innermost:
                lengths[target.value] = rows[0], 1
    rings = Rings([step.nest for step in timed], lengths)
    before[-1] += [
        replace(s, nest=rings.folded(s.nest), exact=s.exact and rings.folded(s.exact))
        for s in timed
    ]
    homes = {rings.names.get(t, t): min(home, innermost) for t, home in steps.scratch.items()}
    return Steps(before, steps.after[:-1], homes)


class _Lowering:
    def __init__(
        self, profile: Profile, blocking: Blocking, machine: Machine, sweep: Sweep | None = None
    ) -> None:
        self._machine, self._sizes, self._parallel = machine, profile.sizes, blocking.parallel
        self._sweep = sweep
        self._levels = [(profile.axes[name], size) for name, size in blocking.levels]
        self._counters = [
            axis(f"{a.name}_block", (a.extent + (n - 1)) // n) for a, n in self._levels
        ]
        self._apart, copies = profile.sharing(blocking)
        self.chunk = axis("chunk", copies)

    def depth(self, depth: int, steps: Steps, facts: Expr) -> Statement:
        scratch = [tensor for tensor, home in steps.scratch.items() if home == depth]
        nests = [step.nest for part in steps.before[depth:] + steps.after[depth:] for step in part]
        shrunk = {tensor: self._shrunk(tensor, nests, steps) for tensor in scratch}
        for new, old in steps.overwrites.items():
            if new in shrunk and old in shrunk and shrunk[new].shape == shrunk[old].shape:
                shrunk[new] = (
                    shrunk[old] if steps.sliced.get(new) == steps.sliced.get(old) else shrunk[new]
                )
        spread = {
            own: with_gaps(own, [t for t in scratch if shrunk[t] is own], nests)
            for own in shrunk.values()
        }
        shrunk = {tensor: spread[own] for tensor, own in shrunk.items()}
        steps = _rewritten(steps, depth, lambda exprs: build.redirect(exprs, shrunk), shrunk)
        once = (step for step in steps.before[depth] if not step.timing)
        body = [statement for step in once for statement in self._run(step, depth, facts)]
        if self._sweep and depth == len(self._levels):
            body.append(self._steps(self._sweep, steps.before[depth], facts))
        if depth < len(self._levels):
            body += (
                self._threads(steps) if depth < self._parallel else self._loop(depth, steps, facts)
            )
        body += [s for step in steps.after[depth] for s in self._run(step, depth, facts)]
        return Allocate(list(dict.fromkeys(shrunk.values())), body)

    def _steps(self, sweep: Sweep, steps: Sequence[Step], facts: Expr) -> Statement:
        turns = []
        for step in steps:
            if step.timing:
                row = next((a for a in step.nest.axes if a.name == TIME), axis(TIME, 1))
                one = replace(
                    step, nest=_one_row(step.nest), exact=step.exact and _one_row(step.exact)
                )
                turns.append((step.timing, row, self._run(one, 1, facts)))
        return stepped(sweep.step, turns)

    def _run_shared(self, step: Step, split: tuple[str, int], facts: Expr) -> list[Statement]:
        profile = Profile(step.nest, self._machine, self._sizes)
        threads = _Lowering(profile, Blocking((split,), 1), self._machine)
        part = replace(step, timing=None, split=None)
        return [threads.depth(0, Steps([[], [part]], [[], []]), facts)]

    def _threads(self, steps: Steps) -> list[Statement]:
        counters = self._counters[: self._parallel]
        body = self._parallel_block(0, steps, TRUE)
        uneven = any(step.masking for step in steps.before[-1])
        private = any(self.chunk in t.vars for s in steps.before[-1] for t in s.nest.targets)
        if not uneven and not private:
            return [Grid(counters, body)]
        apart, counters = counters[: self._apart], counters[self._apart :]
        if not counters:
            return [Grid(apart, body)]
        # A fixed share of the blocks for each private copy gives the same bits on every run.
        units = element_count([counter.extent for counter in counters])
        unit = axis("unit", units)
        values = index.unravel(unit, [counter.extent for counter in counters])
        for counter, value in reversed(list(zip(counters, values, strict=True))):
            body = [Let(counter, value, body)]
        if uneven:  # neighbouring blocks have about the same work, so threads take them in turns
            threads, turn = self.chunk.extent, axis("round", units)
            rounds = (units - self.chunk + threads - 1) // threads
            body = [Let(unit, turn * threads + self.chunk, body)]
            return [Grid([*apart, self.chunk], [Loop(turn, body, const(0), rounds)])]
        start, stop = (units * (self.chunk + n) // self.chunk.extent for n in (0, 1))
        return [Grid([*apart, self.chunk], [Loop(unit, body, start, stop)])]

    def _parallel_block(self, depth: int, steps: Steps, facts: Expr) -> list[Statement]:
        if depth == self._parallel:
            return [self.depth(depth, steps, facts)]
        (a, size), counter = self._levels[depth], self._counters[depth]

        def block(start: Expr, extent: Expr) -> list[Statement]:
            return self._parallel_block(
                depth + 1, *self._restricted(depth, steps, facts, start, extent)
            )

        whole, rest = _full_blocks(a.extent, size)
        if rest.equals(0):
            return block(counter * size, const(size))
        full = axis(f"{a.name}_share", whole)  # a serial loop around it may cut the same axis
        complete = [Let(full, counter, block(full * size, const(size)))]
        return [If(counter < whole, complete, block(whole * size, rest))]

    def _loop(self, depth: int, steps: Steps, facts: Expr) -> list[Statement]:
        def block(start: Expr, extent: Expr) -> list[Statement]:
            return [self.depth(depth + 1, *self._restricted(depth, steps, facts, start, extent))]

        a, size = self._levels[depth]
        whole, rest = _full_blocks(a.extent, size)
        full = axis(f"{a.name}_full", whole)
        body: list[Statement] = [Loop(full, block(full * size, const(size)))]
        return body if rest.equals(0) else [*body, If(rest > 0, block(whole * size, rest))]

    def _restricted(
        self, depth: int, steps: Steps, facts: Expr, start: Expr, extent: Expr
    ) -> tuple[Steps, Expr]:
        """The deeper steps for one block of an axis. Their scratch counts from its start."""
        whole = self._levels[depth][0]
        part = const(0) if extent.equals(1) else axis(whole.name, extent)
        relative = axis("relative", whole.extent)
        sliced = {
            t: _dims_along(whole, t, steps) for t, home in steps.scratch.items() if home > depth
        }

        def localise(expr: Expr) -> Expr | None:
            if expr.op != "load" or not sliced.get(expr.value):
                return None
            args = list(expr.args)
            for dim in sliced[expr.value]:
                args[dim] = build.substitute(args[dim], {whole: relative})
            return node("load", tuple(args), expr.dtype, expr.value)

        def rewrite(exprs: Sequence[Expr]) -> list[Expr]:
            local = build.transform(exprs, localise) if any(sliced.values()) else exprs
            return build.substitute_all(local, {whole: start + part, relative: part})

        inside = _rewritten(steps, depth + 1, rewrite, axes={whole: part})
        inside.sliced = {
            t: steps.sliced.get(t, set()) | sliced.get(t, set()) for t in steps.scratch
        }
        if extent.is_const and (chunked := _rounded_up(whole.extent)):
            facts &= (start + part + 1) * chunked[1] <= chunked[0]
        return inside, facts & (start + part < whole.extent)

    def _shrunk(self, tensor: Tensor, nests: Sequence[Nest], steps: Steps) -> Tensor:
        covers = [w.cover or w.index for nest in nests for w in nest.writes if tensor in w.tensors]
        shape = list(tensor.shape)
        for dim in steps.sliced.get(tensor, ()):
            ends = [index.extreme(cover[dim], upper=True) + 1 for cover in covers]
            shape[dim] = functools.reduce(build.maximum, ends)
        return Tensor(tensor.name, tuple(shape), tensor.dtype)

    def _run(self, step: Step, depth: int, facts: Expr) -> list[Statement]:
        if step.split and any(a.name == step.split[0] for a in step.nest.axes):
            return self._run_shared(step, step.split, facts)
        if step.tiling is None:
            return self._run_plainly(step.nest, step.masking, depth, facts)
        body = tiled(step.nest, step.tiling, step.lanes, facts, step.masking)
        if step.exact is None:
            return body
        failed = build.any_of(build.call("isnan", cell(flag, const(0))) for flag in step.checks)
        reduced = {a.name for a in step.exact.reduced(step.exact.writes[0])}
        order = tuple(sorted(step.tiling.order, key=reduced.__contains__))
        exact = tiled(step.exact, Tiling(None, order), 1, facts, step.masking)
        return [If(failed, exact, body)]

    def _run_plainly(
        self, nest: Nest, masking: Masking, depth: int, facts: Expr
    ) -> list[Statement]:
        if self._sweep:  # a helper that runs once takes all the steps as plain rows
            nest = nest.renamed({a: axis("rows", a.extent) for a in nest.axes if a.name == TIME})
            nest = walk_forwards(nest)
        nest = split_divided(nest.without_unit_axes())
        lanes = natural_lanes(nest, self._machine)
        tiling = plain_tiling(nest, lanes, self._sizes)
        if depth == 0:
            blocking = plain_blocking(nest, tiling, lanes, self._sizes, self._machine.cores)
            if blocking.levels:
                profile = Profile(nest, self._machine, self._sizes, masking is Masking.PATCHY)
                config = CpuConfig(blocking, (tiling,))
                return [lower_blocks([profile], nest.outputs, config, self._machine)]
        return tiled(nest, tiling, lanes, facts, masking)


def _rounded_up(extent: Expr) -> tuple[Expr, int] | None:
    """(n, length), if this symbolic extent counts chunks of which the last may be short."""
    match extent:
        case Expr("floordiv", (padded, length)) if length.is_const and length.value > 1:
            n = padded - (length.value - 1)
            return (n, length.value) if n.lo >= 0 else None
    return None


def _full_blocks(extent: Expr, size: int) -> tuple[Expr, Expr]:
    """Their number, and what is left. A short chunk is left over, so that they need no masks."""
    if not (chunked := _rounded_up(extent)):
        return extent // size, extent % size
    whole = chunked[0] // (chunked[1] * size)
    return whole, build.maximum(build.minimum(extent - whole * size, size), 0)


def _one_row(nest: Nest) -> Nest:
    return replace(nest, axes=tuple(a for a in nest.axes if a.name != TIME))


def _dims_along(whole: Expr, tensor: Tensor, steps: Steps) -> set[int]:
    writes = (w for part in steps.before + steps.after for s in part for w in s.nest.writes)
    write = next(w for w in writes if tensor in w.tensors)
    return {
        dim for dim, position in enumerate(write.cover or write.index) if whole in position.vars
    }


def _rewritten(
    steps: Steps,
    depth: int,
    rewrite: Rewrite,
    tensors: dict[Tensor, Tensor] | None = None,
    axes: dict[Expr, Expr] | None = None,
) -> Steps:
    """The steps at `depth` and deeper, with other expressions, and maybe tensors or axes."""
    tensors, axes = tensors or {}, axes or {}
    if not tensors and not axes:
        return steps

    def nest_of(nest: Nest) -> Nest:
        kept = (axes.get(a, a) for a in nest.axes)
        return replace(nest.rewritten(rewrite), axes=tuple(a for a in kept if a.is_axis))

    def step_of(step: Step) -> Step:
        checks = tuple(tensors.get(flag, flag) for flag in step.checks)
        return replace(
            step, nest=nest_of(step.nest), checks=checks, exact=step.exact and nest_of(step.exact)
        )

    before, after = (
        [[step_of(step) for step in part] if n >= depth else [] for n, part in enumerate(parts)]
        for parts in (steps.before, steps.after)
    )
    return replace(steps, before=before, after=after)
