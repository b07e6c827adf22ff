"""A config of a fixed shape, for the same kernel with symbolic sizes.

Axes are joined only where the inner one is fixed, so one axis there may be several here:

    g0 < 256, a0 < 32     ->     g0 < 4, g1 < n, a0 < 32     with n = 64
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from adjoint.ir.expr import Expr
from schedules.cpu.config import Blocking, CpuConfig, Tiling
from schedules.fusion.groups import Group
from schedules.task import ConfigError
from schedules.work import Sizes

Parts = dict[str, list[tuple[str, int]]]
"""For each joined axis, the names and extents of its parts, outermost first."""


def with_axes_apart(config: CpuConfig, joined: Group, apart: Group, sizes: Sizes) -> CpuConfig:
    """At `sizes`, the two groups have the same points."""
    if len(joined.nests) != len(apart.nests):
        raise ConfigError("the kernels have different nests")
    shared, tilings = _parts(joined.shared, apart.shared, sizes), []
    for tiling, theirs, ours in zip(config.tilings, joined.nests, apart.nests, strict=True):
        own = [a for a in theirs.axes if a not in joined.shared]
        parts = _parts(own, [a for a in ours.axes if a not in apart.shared], sizes)
        tilings.append(_tiling(tiling, shared | parts))
    levels = [_levels(shared[name], size) for name, size in config.blocking.levels]
    parallel = sum(map(len, levels[: config.blocking.parallel]))
    return CpuConfig(
        Blocking(tuple(one for some in levels for one in some), parallel), tuple(tilings)
    )


def _parts(joined: Sequence[Expr], apart: Sequence[Expr], sizes: Sizes) -> Parts:
    rest, parts = [(a.name, sizes.of(a.extent)) for a in apart], Parts()
    for whole in joined:
        parts[whole.name], left = [], sizes.of(whole.extent)
        while (
            rest and rest[0][1] and left % rest[0][1] == 0 and (left > 1 or not parts[whole.name])
        ):
            left //= rest[0][1]
            parts[whole.name].append(rest.pop(0))
        if left != 1 or not parts[whole.name]:
            raise ConfigError("the kernels have different axes")
    return parts


def _tiling(tiling: Tiling, parts: Mapping[str, Sequence[tuple[str, int]]]) -> Tiling:
    inner = {name: some[-1][0] for name, some in parts.items()}
    return replace(
        tiling,
        vector=tiling.vector and inner[tiling.vector],
        order=tuple(part for name in tiling.order for part, _ in parts[name]),
        tile=tuple(sorted((inner[name], count) for name, count in tiling.tile)),
        stretch=tiling.stretch and (inner[tiling.stretch[0]], tiling.stretch[1]),
    )


def _levels(parts: Sequence[tuple[str, int]], size: int) -> list[tuple[str, int]]:
    """A block cuts the first part, from the inside, that it does not hold whole."""
    *outer, (name, extent) = parts
    if outer and size >= extent:
        return _levels(outer, size // extent)
    return [*((part, 1) for part, length in outer if length > 1), (name, size)]
