"""The cost model of one tuning run: XGBoost learns how its times depart from the predicted ones.

Each kernel's mean departure is left out of the target, as it does not affect the ranking.
"""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xgboost

from adjoint.ir.evaluate import Array
from schedules.task import ConfigError
from tuner.log.records import Config, canonical

_ROUNDS = 30
_SETTINGS = {
    "nthread": 1,
    "base_score": 0.0,
    "verbosity": 0,
    "max_depth": 3,
    "eta": 0.15,
    "min_child_weight": 0.3,
    "colsample_bytree": 0.4,
    "tree_method": "exact",
}


class Searchable(Protocol):
    """What searching needs of a task. A replayed log can be one too."""

    summary: str

    def default(self) -> Config: ...
    def rivals(self) -> list[Config]: ...
    def sample(self, rng: random.Random) -> Config: ...
    def mutate(self, config: Config, rng: random.Random) -> Config: ...
    def predicted(self, config: Config) -> float: ...
    def features(self, config: Config) -> dict[str, float]: ...


@dataclass(frozen=True)
class Candidate:
    config: Config
    key: bytes
    predicted: float
    features: dict[str, float]

    @classmethod
    def of(cls, task: Searchable, config: Config) -> "Candidate | None":
        """None for a config outside the task's space."""
        try:
            predicted = max(task.predicted(config), 1e-9)
        except ConfigError:
            return None
        return cls(config, canonical(config), predicted, task.features(config))


Samples = Sequence[tuple[Candidate, float]]
"""Candidates of one kernel on one device, with their seconds."""


class CostModel:
    def __init__(self) -> None:
        self._booster: Any = None
        self._names: list[str] = []

    def predict(self, candidates: Sequence[Candidate]) -> Array:
        """Log seconds, up to a constant for each kernel."""
        learned = self._booster.inplace_predict(self._matrix(candidates)) if self._booster else 0
        return np.asarray(np.log([candidate.predicted for candidate in candidates]) + learned)

    def fit(self, groups: Iterable[Samples]) -> None:
        groups = [group for group in groups if len(group) > 1]
        if not groups:
            return
        candidates = [candidate for group in groups for candidate, _ in group]
        targets, weights = [], []
        for group in groups:
            seconds = np.array([seconds for _, seconds in group])
            departure = np.log(seconds / [candidate.predicted for candidate, _ in group])
            # The order of the best matters most.
            weights.append(np.maximum(seconds.min() / seconds, 0.1))
            targets.append(departure - np.average(departure, weights=weights[-1]))
        self._names = sorted({name for candidate in candidates for name in candidate.features})
        labels, weight = np.concatenate(targets), np.concatenate(weights)
        data = xgboost.DMatrix(self._matrix(candidates), labels, weight=weight, nthread=1)
        self._booster = xgboost.train(_SETTINGS, data, _ROUNDS)

    def _matrix(self, candidates: Sequence[Candidate]) -> Array:
        rows = [[c.features.get(name, math.nan) for name in self._names] for c in candidates]
        return np.array(rows, "f")
