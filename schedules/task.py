"""A task is one kernel of a plan: the unit that has knobs, and that is timed on its own."""

import abc
import random
from typing import Any

from adjoint.ir.expr import Tensor
from schedules.code.statements import Statement
from schedules.learned import Term
from schedules.work import Sizes

Config = dict[str, Any]
"""Named knobs with plain JSON values."""


class ConfigError(ValueError):
    """A config that does not describe a schedule of this task."""


def positive(number: Any) -> int:
    """A count read from a config."""
    if not isinstance(number, int) or number < 1:
        raise ValueError(f"{number!r} is not a positive integer")
    return number


class Task(abc.ABC):
    """Equal keys mean equal kernels up to names, so one config serves them all."""

    key: str
    summary: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @abc.abstractmethod
    def default(self) -> Config:
        """The config that is predicted to be fastest."""

    def forget_estimates(self) -> None:  # noqa: B027
        """For when the hardware model's numbers have changed."""

    def rivals(self) -> list[Config]:
        """The best configs of other kinds than the default, which small steps would not reach."""
        return []

    def adopted(self, config: Config, donor: "Task", sizes: Sizes) -> Config:
        """A config of the same kernel at another shape, which is this one's at `sizes`."""
        return config

    @abc.abstractmethod
    def sample(self, rng: random.Random) -> Config:
        """A random config from the whole space."""

    @abc.abstractmethod
    def mutate(self, config: Config, rng: random.Random) -> Config:
        """A neighbour of `config`; equal to it only if there is none."""

    @abc.abstractmethod
    def estimate(self, config: Config) -> float:
        """Seconds, by the hardware model. Raises ConfigError for a config outside the space."""

    @abc.abstractmethod
    def features(self, config: Config) -> dict[str, float]:
        """The schedule's structure as named numbers that mean the same for every operator."""

    def terms(self, config: Config) -> list[Term]:
        """The parts of the estimate that the learned model corrects, each by its own features."""
        return [Term(self.estimate(config), self.features(config))]

    def predicted(self, config: Config) -> float:
        """Seconds, by the hardware model and the learned one together."""
        return self.estimate(config)

    @abc.abstractmethod
    def lower(self, config: Config) -> Statement:
        """The loop program, with its own scratch allocated inside."""
