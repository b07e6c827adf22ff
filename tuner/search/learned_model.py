"""The cost model: XGBoost learns how measured times depart from the hardware model's estimates.

A shipped model does so for any operator. On top of it, a small one learns the run at hand.
Each kernel's mean departure is left out of the target, as it does not affect the ranking.
"""

import functools
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xgboost

from adjoint.ir.evaluate import Array
from schedules.task import ConfigError
from tuner.files import PathLike, replacing
from tuner.log.records import Config, canonical

MODELS = Path(__file__).parents[1] / "models"
_COMMON = {"nthread": 1, "base_score": 0.0, "verbosity": 0}
_SHIPPED = _COMMON | {
    "max_depth": 6,
    "eta": 0.05,
    "min_child_weight": 4,
    "colsample_bytree": 0.6,
    "subsample": 0.8,
}
_ONLINE = _COMMON | {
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
    def estimate(self, config: Config) -> float: ...
    def features(self, config: Config) -> dict[str, float]: ...


@dataclass(frozen=True)
class Candidate:
    config: Config
    key: bytes
    estimate: float
    features: dict[str, float]

    @classmethod
    def of(cls, task: Searchable, config: Config) -> "Candidate | None":
        """None for a config outside the task's space."""
        try:
            estimate = max(task.estimate(config), 1e-9)
        except ConfigError:
            return None
        return cls(config, canonical(config), estimate, task.features(config))


Samples = Sequence[tuple[Candidate, float]]
"""Candidates of one kernel on one device, with their seconds."""


class CostModel:
    def __init__(self, shipped: Any = None) -> None:
        self._shipped = shipped
        self._online: Any = None

    @classmethod
    def for_kind(cls, kind: str) -> "CostModel":
        return cls(_shipped_model(kind))

    def predict(self, candidates: Sequence[Candidate]) -> Array:
        """Log seconds, up to a constant for each kernel."""
        return np.asarray(self._prior(candidates) + _predict(self._online, candidates))

    def fit(self, groups: Iterable[Samples]) -> None:
        groups = [group for group in groups if len(group) > 1]
        if groups:
            self._online = _train(groups, self, _ONLINE, 30)

    def _prior(self, candidates: Sequence[Candidate]) -> Array:
        prior: Array = np.log([c.estimate for c in candidates]) + _predict(
            self._shipped, candidates
        )
        return prior


def ship(groups: Sequence[Samples], kind: str, path: PathLike | None) -> None:
    """Trains a model for any operator. Without a `path`, it replaces the shipped one."""
    with replacing(path or MODELS / f"{kind}.ubj") as draft:
        draft.write_bytes(_train(groups, CostModel(), _SHIPPED, 200).save_raw("ubj"))
    _shipped_model.cache_clear()


@functools.cache
def _shipped_model(kind: str) -> Any:
    path = MODELS / f"{kind}.ubj"
    return xgboost.Booster(_COMMON, model_file=path) if path.exists() else None


def _matrix(candidates: Sequence[Candidate], names: Sequence[str]) -> Array:
    return np.array([[c.features.get(name, math.nan) for name in names] for c in candidates], "f")


def _predict(booster: Any, candidates: Sequence[Candidate]) -> Any:
    if booster is None:
        return 0.0
    return booster.inplace_predict(_matrix(candidates, booster.attr("features").split("\n")))


def _train(
    groups: Sequence[Samples], base: CostModel, settings: dict[str, Any], rounds: int
) -> Any:
    candidates = [candidate for group in groups for candidate, _ in group]
    targets, weights = [], []
    for group in groups:
        seconds = np.array([seconds for _, seconds in group])
        departure = np.log(seconds) - base._prior([candidate for candidate, _ in group])
        # The order of the best matters most.
        weights.append(np.maximum(seconds.min() / seconds, 0.1))
        targets.append(departure - np.average(departure, weights=weights[-1]))
    names = sorted({name for candidate in candidates for name in candidate.features})
    data = xgboost.DMatrix(
        _matrix(candidates, names),
        np.concatenate(targets),
        weight=np.concatenate(weights),
        nthread=1,
    )
    booster = xgboost.train(settings, data, rounds)
    booster.set_attr(features="\n".join(names))
    return booster
