"""How the lanes of a vector access lie in memory."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adjoint.ir import build, index
from adjoint.ir.expr import TRUE, Expr, const
from schedules.code.statements import cell, lane_of


@dataclass(frozen=True)
class LaneRun:
    """Strided accesses at consecutive offsets: together, one contiguous row for each live lane."""

    cells: list[Expr]
    lanes: int
    stride: int
    start: Expr
    live: Sequence[int]
    uniform: Expr  # the part of their mask that is the same on all lanes


@functools.lru_cache(maxsize=4096)
def stride_of(access: Expr, lane: Expr) -> tuple[int | None, Expr]:
    """The step from lane to lane, if it is constant and not zero, and the first offset."""
    stride = index.coefficient(access.args[0], lane) or None
    return stride, access.args[0] - lane * (stride or 0)


def split_mask(access: Expr) -> tuple[Expr, Expr]:
    """The part of the mask that is the same on all lanes, and the rest."""
    parts = build.conjuncts(access.args[1])
    uniform = build.all_of(part for part in parts if lane_of(part) is None)
    return uniform, build.all_of(part for part in parts if lane_of(part) is not None)


def by_lane(access: Expr, lane: Expr) -> list[Expr]:
    return [build.substitute(access, {lane: const(n)}) for n in range(lane.hi + 1)]


@functools.lru_cache(maxsize=256)
def live_lanes(mask: Expr, lane: Expr) -> Sequence[int]:
    """The lanes on which `mask` holds, if they are known now and consecutive; else none."""
    if mask.tensors or not mask.vars <= {lane}:
        return ()
    live = [n for n, holds in enumerate(by_lane(mask, lane)) if holds is TRUE]
    return live if live and live[-1] - live[0] < len(live) else ()


def strided_runs(accesses: list[Expr]) -> Iterator[LaneRun]:
    families: dict[tuple[Expr, Expr, int], dict[int, Expr]] = defaultdict(dict)
    for access in accesses:
        lane = lane_of(access)
        if lane is not None and len(access.tensors) == 1:
            stride, start = stride_of(access, lane)
            if stride is not None and abs(stride) > 1:
                shift = index.terms(start)[1]
                families[cell(access.value, start - shift, access.args[1]), lane, stride][shift] = (
                    access
                )
    for (base, lane, stride), members in families.items():
        uniform, varying = split_mask(base)
        live = live_lanes(varying, lane)
        while members and live:
            first, cells = min(members), list[Expr]()
            while first + len(cells) in members and len(cells) < min(lane.hi + 1, abs(stride)):
                cells.append(members.pop(first + len(cells)))
            yield LaneRun(cells, lane.hi + 1, stride, base.args[0] + first, live, uniform)
