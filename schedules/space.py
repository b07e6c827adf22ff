"""A task whose configs are the points of one or more spaces, and the local search through them."""

import abc
import functools
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from adjoint.ir.expr import Tensor
from schedules.fingerprint import fingerprint
from schedules.fusion.groups import Group
from schedules.learned import Term, trees_for
from schedules.task import Config, ConfigError, Task

Point = TypeVar("Point", bound=Hashable)

PROMISING = 1.8  # times the best estimate
_MOST_RIVALS = 5


class Space(abc.ABC, Generic[Point]):
    """Each method is that of `Task`, on a parsed config."""

    marker: str | None = None
    """A key that only this space's configs have, unless it is a task's first space."""
    kind: str
    """Of target, whose learned model applies."""

    def terms(self, point: Point) -> list[Term]:
        return [Term(self.estimate(point), self.features(point))]

    def predicted(self, point: Point) -> float:
        trees = trees_for(self.kind)
        return sum(term.seconds * trees.factor(term.features) for term in self.terms(point))

    @abc.abstractmethod
    def default(self) -> Point: ...
    @abc.abstractmethod
    def rivals(self) -> Iterable[Point]: ...
    @abc.abstractmethod
    def sample(self, rng: random.Random) -> Point: ...
    @abc.abstractmethod
    def mutate(self, point: Point, rng: random.Random) -> Point: ...
    @abc.abstractmethod
    def estimate(self, point: Point) -> float: ...
    @abc.abstractmethod
    def features(self, point: Point) -> dict[str, float]: ...
    @abc.abstractmethod
    def parse(self, config: Config) -> Point: ...
    @abc.abstractmethod
    def to_json(self, point: Point) -> Config: ...


class SpacedTask(Task):
    """A task whose configs are the points of its spaces."""

    @abc.abstractmethod
    def make_spaces(self) -> Sequence[Space[Any]]: ...

    @functools.cached_property
    def _spaces(self) -> list[Space[Any]]:
        return list(self.make_spaces())

    @functools.cached_property
    def _best(self) -> tuple[Space[Any], Any]:
        defaults = [(space, space.default()) for space in self._spaces]
        return min(defaults, key=lambda pair: pair[0].predicted(pair[1]))

    def forget_estimates(self) -> None:
        for name in "_spaces", "_best":
            vars(self).pop(name, None)

    def parse(self, config: Config) -> tuple[Any, Any]:
        """The space of a config, and its point there."""
        if not isinstance(config, dict):
            raise ConfigError(f"a config is a dict of knobs, not {config!r}")
        space = next((s for s in self._spaces if s.marker in config), self._spaces[0])
        return space, space.parse(config)

    def default(self) -> Config:
        space, point = self._best
        return space.to_json(point)

    def rivals(self) -> list[Config]:
        others = dict.fromkeys((s, point) for s in self._spaces for point in s.rivals())
        ranked = sorted(others, key=lambda pair: pair[0].predicted(pair[1]))
        configs = [s.to_json(point) for s, point in ranked if (s, point) != self._best]
        limit = PROMISING * self.estimate(self.default())
        return [config for config in configs[:_MOST_RIVALS] if self.estimate(config) < limit]

    def sample(self, rng: random.Random) -> Config:
        first, *special = self._spaces
        space = rng.choice([first, *special, *special]) if special else first
        return space.to_json(space.sample(rng))

    def mutate(self, config: Config, rng: random.Random) -> Config:
        space, point = self.parse(config)
        return dict(space.to_json(space.mutate(point, rng)))

    def estimate(self, config: Config) -> float:
        space, point = self.parse(config)
        return float(space.estimate(point))

    def features(self, config: Config) -> dict[str, float]:
        space, point = self.parse(config)
        return dict(space.features(point))

    def terms(self, config: Config) -> list[Term]:
        space, point = self.parse(config)
        return list(space.terms(point))

    def predicted(self, config: Config) -> float:
        space, point = self.parse(config)
        return float(space.predicted(point))


class GroupTask(SpacedTask):
    """`group` has its canonical names, and `inputs` are in the order of the plan."""

    def __init__(
        self, group: Group, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], summary: str
    ) -> None:
        self.group, self.inputs, self.outputs, self.summary = group, inputs, outputs, summary
        self.key = fingerprint([group, inputs, outputs])


def descend(
    point: Point,
    neighbourhoods: Sequence[Callable[[Point], Iterable[Point]]],
    cost: Callable[[Point], float],
    least_gain: float,
) -> Point:
    """Follows each neighbourhood in turn for as long as it gains, until none does."""
    while True:
        start = point
        for neighbours in neighbourhoods:
            while (better := _better(point, neighbours(point), cost, least_gain)) is not None:
                point = better
        if point is start or len(neighbourhoods) == 1:
            return point


def _better(
    point: Point, neighbours: Iterable[Point], cost: Callable[[Point], float], least_gain: float
) -> Point | None:
    """The first neighbour with a large gain, or else the best."""
    best, current = None, cost(point)
    lowest = (1 - least_gain) * current
    for neighbour in neighbours:
        if (time := cost(neighbour)) < lowest:
            best, lowest = neighbour, time
            if lowest < 0.85 * current:
                break
    return best
