"""A space that is searched from its best seeds, one knob at a time."""

import abc
import bisect
import functools
import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from schedules.cuda.gpu import Gpu
from schedules.cuda.model.seconds import Costs
from schedules.space import Space, descend
from schedules.task import ConfigError

T = TypeVar("T", bound=Hashable)

_STARTS = 4
_LEAST_GAIN = 0.003


class SeededSpace(Space[T]):
    kind = "cuda"

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.seconds = functools.lru_cache(maxsize=2**14)(self._seconds)

    @abc.abstractmethod
    def seeds(self) -> Iterable[T]: ...

    @abc.abstractmethod
    def moves(self) -> Iterable[Callable[[T], T]]: ...

    @abc.abstractmethod
    def costs(self, point: T) -> Costs:
        """Raises ConfigError for a point that is not valid."""

    def family(self, point: T) -> Hashable:
        """Seeds of one family tend to descend to the same point."""
        return point

    def estimate(self, point: T) -> float:
        return self.costs(point).seconds(self.gpu)

    def _seconds(self, point: T) -> float:
        try:
            return self.estimate(point)
        except ConfigError:
            return math.inf

    @functools.cached_property
    def starts(self) -> list[T]:
        """The valid seeds, the fastest first."""
        valid = (seed for seed in dict.fromkeys(self.seeds()) if self.seconds(seed) < math.inf)
        return sorted(valid, key=self.seconds)

    @functools.cached_property
    def _moves(self) -> list[Callable[[T], T]]:
        return list(self.moves())

    @functools.cached_property
    def _optima(self) -> list[T]:
        leaders: dict[Hashable, T] = {}
        for start in self.starts:
            leaders.setdefault(self.family(start), start)
        singly = [functools.partial(_only, move) for move in self._moves]
        starts = list(leaders.values())[:_STARTS]
        return [descend(start, singly, self.seconds, _LEAST_GAIN) for start in starts]

    def default(self) -> T:
        return min(self._optima, key=self.predicted)

    def rivals(self) -> list[T]:
        return self._optima

    def sample(self, rng: random.Random) -> T:
        # On a large problem the slowest seeds would take minutes to run.
        (point,) = rng.choices(self.starts, [1 / self.seconds(start) for start in self.starts])
        for _ in range(rng.randrange(8)):
            point = self.mutate(point, rng)
        return point

    def mutate(self, point: T, rng: random.Random) -> T:
        neighbours = (move(point) for move in rng.sample(self._moves, len(self._moves)))
        return next((n for n in neighbours if n != point and self.seconds(n) < math.inf), point)


def _only(move: Callable[[T], T], point: T) -> list[T]:
    return [move(point)]


@functools.lru_cache(maxsize=1024)
def ladder(extent: int, most: int) -> Sequence[int]:
    """The counts worth trying along an axis: powers of two, and those that divide it."""
    powers = itertools.takewhile(lambda n: n < 2 * extent, (2**n for n in itertools.count()))
    divisors: Iterator[int] = (n for n in range(1, min(extent, most) + 1) if extent % n == 0)
    return sorted({1, *divisors, *(n for n in powers if n <= most)})


def next_rung(rungs: Sequence[int], count: int, direction: int) -> int:
    """The count above or below `count`; a direction of 2 or -2 about doubles or halves it."""
    if direction > 0:
        n = bisect.bisect_left(rungs, count + 1 if direction == 1 else 2 * count)
    else:
        n = bisect.bisect_right(rungs, count - 1 if direction == -1 else count // 2) - 1
    return rungs[min(max(n, 0), len(rungs) - 1)]
