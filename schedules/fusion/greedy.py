"""Greedy merging of the nodes of a dataflow graph, best pair first, without making a cycle."""

import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from adjoint.ir.expr import Tensor
from adjoint.ir.stage import Flow

_NEIGHBOURS = 12  # of the many users of one tensor, only those this close are paired


T = TypeVar("T", bound=Flow)
F = TypeVar("F", bound=Flow)
Offer = tuple[float, Callable[[], T]]
"""The gain of a merge, and how to make it."""


def merge_greedily(
    steps: Sequence[F],
    kind: type[T] | tuple[type[T], ...],
    merge: Callable[[T, T], Offer[T] | None],
) -> list[F | T]:
    """Only steps of one `kind` merge. In `merge(first, second)`, `second` may read from `first`."""
    alive: dict[int, F | T] = dict(enumerate(steps))
    rank = {n: n for n in alive}
    users: dict[Tensor, set[int]] = defaultdict(set)
    producer: dict[Tensor, int] = {}
    offers: list[tuple[float, int, int, int, Callable[[], T]]] = []
    tickets, numbers = itertools.count(), itertools.count(len(steps))

    def parents(n: int) -> set[int]:
        return {producer[t] for t in alive[n].inputs if t in producer} - {n}

    def reaches_indirectly(source: int, target: int) -> bool:
        pending, seen = list(parents(target) - {source}), set()
        while pending:
            n = pending.pop()
            if n == source:
                return True
            if n not in seen:
                seen.add(n)
                pending += parents(n)
        return False

    def enter(n: int) -> None:
        step = alive[n]
        producer.update(dict.fromkeys(step.outputs, n))
        partners: set[int] = set()
        for tensor in step.inputs + step.outputs:
            nearest = sorted(
                users[tensor] & alive.keys(), key=lambda m: (abs(rank[m] - rank[n]), m)
            )
            partners.update(nearest[:_NEIGHBOURS])
            users[tensor].add(n)
        for m in sorted(partners - {n}):
            later = m in parents(n) or (n not in parents(m) and rank[m] < rank[n])
            first, second = (m, n) if later else (n, m)
            a, b = alive[first], alive[second]
            if isinstance(a, kind) and isinstance(b, kind) and (offer := merge(a, b)):
                heapq.heappush(offers, (-offer[0], next(tickets), first, second, offer[1]))

    for n in range(len(steps)):
        enter(n)
    while offers:
        _, _, first, second, merged = heapq.heappop(offers)
        if first not in alive or second not in alive:
            continue
        if reaches_indirectly(first, second) or reaches_indirectly(second, first):
            continue
        n = next(numbers)
        del alive[first], alive[second]
        alive[n], rank[n] = merged(), min(rank[first], rank[second])
        enter(n)
    return in_order([alive[n] for n in sorted(alive, key=lambda n: (rank[n], n))])


def in_order(steps: Sequence[F]) -> list[F]:
    """Producers first."""
    producer = {tensor: n for n, step in enumerate(steps) for tensor in step.outputs}
    parents = [{producer[t] for t in s.inputs if t in producer} - {n} for n, s in enumerate(steps)]
    # Among ready steps the earliest goes first, which keeps lifetimes short.
    sorter = graphlib.TopologicalSorter(dict(enumerate(parents)))
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for n in sorter.get_ready():
            heapq.heappush(ready, n)
        n = heapq.heappop(ready)
        ordered.append(steps[n])
        sorter.done(n)
    return ordered


def each(steps: Sequence[Flow], kind: type[T], rule: Callable[[T], Sequence[Flow]]) -> list[Flow]:
    """Each step of one `kind` replaced by those that `rule` gives for it."""
    return [new for step in steps for new in (rule(step) if isinstance(step, kind) else [step])]
