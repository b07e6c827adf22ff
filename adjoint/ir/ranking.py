"""The first k of some values in sorted order, as a state of k values and then their positions.

NaN counts as the largest value, and of equal values the one at the lowest position comes first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from adjoint.ir import build
from adjoint.ir.expr import FALSE, Expr, const, dtype_range, is_float

POSITION = "int32"


class Entry(NamedTuple):
    value: Expr
    position: Expr


def nothing(largest: bool, dtype: str) -> Entry:
    """It comes after every other entry."""
    lowest, highest = (-math.inf, math.nan) if is_float(dtype) else dtype_range(dtype)
    return Entry(const(lowest if largest else highest, dtype), const(2**31 - 1, POSITION))


def state_of(entries: Sequence[Entry]) -> list[Expr]:
    return [part for parts in zip(*entries, strict=True) for part in parts]


def entries_of(state: Sequence[Expr]) -> list[Entry]:
    return list(map(Entry, state[: len(state) // 2], state[len(state) // 2 :]))


def inserted(entries: Sequence[Entry], new: Entry, largest: bool) -> list[Entry]:
    ahead = [_precedes(new, entry, largest) for entry in entries]
    result = [_choose(test, new, entry) for test, entry in zip(ahead, entries, strict=True)]
    return [result[0], *map(_choose, ahead, entries, result[1:])]


def merged(left: Sequence[Entry], right: Sequence[Entry], largest: bool) -> list[Entry]:
    """The better of each pair from opposite ends, put in order by a bitonic network."""
    pairs = zip(left, reversed(right), strict=True)
    best = [_choose(_precedes(a, b, largest), a, b) for a, b in pairs]
    width = 1 << (len(best) - 1).bit_length()
    absent = width - len(best)  # the network's first places, which would never move
    for distance in (width >> level for level in range(1, width.bit_length())):
        for low in (n for n in range(len(best)) if not (n + absent) & distance):
            a, b = best[low], best[low + distance]
            in_order = _precedes(a, b, largest)
            best[low], best[low + distance] = _choose(in_order, a, b), _choose(in_order, b, a)
    return best


def may_enter(entries: Sequence[Entry], value: Expr, largest: bool) -> Expr:
    """A quick test, which is false for nearly all that `inserted` would leave out."""
    return ~(value < entries[-1].value if largest else entries[-1].value < value)


def _precedes(a: Entry, b: Entry, largest: bool) -> Expr:
    low, high = (b.value, a.value) if largest else (a.value, b.value)
    low_nan, high_nan = (
        build.call("isnan", x) if is_float(x.dtype) else FALSE for x in (low, high)
    )
    earlier = a.position < b.position
    return (low < high) | (high_nan & ~low_nan) | (earlier & (build.eq(low, high) | high_nan))


def _choose(condition: Expr, a: Entry, b: Entry) -> Entry:
    return Entry(*(build.select(condition, x, y) for x, y in zip(a, b, strict=True)))
