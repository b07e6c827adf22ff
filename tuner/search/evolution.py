"""Chooses which configs of one kernel to measure next."""

import functools
import math
import random
import re
from collections import deque
from collections.abc import Iterable

import numpy as np

from tuner.log.history import ranking
from tuner.log.records import Config, KernelRecord, canonical
from tuner.search.learned_model import Candidate, CostModel, Samples, Searchable

# New configs scored for each one offered. Scoring must stay cheaper than measuring.
_FRESH_SAMPLES = 6
_CHILDREN = 5
_GENERATIONS = 3
_KEPT = 400
_MAX_DUPLICATES = 12


class KernelSearch:
    """Evolves a pool of unmeasured configs under the cost model, and offers the most promising.

    `explore` is the share of offers that are drawn at random instead.
    """

    def __init__(self, task: Searchable, rng: random.Random, explore: float = 0.0) -> None:
        self.task, self._rng, self._explore = task, rng, explore
        self.measured: list[tuple[Candidate, float]] = []  # fastest first
        self.known_code: set[str] = set()
        self.attempts = 0
        self._failed: list[Candidate] = []
        self._taken: set[bytes] = set()
        self._pool: dict[bytes, Candidate] = {}
        self._first = deque([task.default()])
        self._duplicates = 0
        self._dry = False
        self.estimate = task.predicted(task.default())

    @functools.cached_property
    def _rivals(self) -> deque[Config]:
        return deque(self.task.rivals())

    @property
    def best(self) -> float | None:
        return self.measured[0][1] if self.measured else None

    @property
    def seconds(self) -> float:
        """The best guess of this kernel's time."""
        return self.best or (math.inf if self._failed else self.estimate)

    @property
    def exhausted(self) -> bool:
        return self._dry or self._duplicates >= _MAX_DUPLICATES

    def resume(self, trials: list[KernelRecord]) -> None:
        valid = {id(trial) for trial in ranking(trials)}
        for trial in trials:
            if not (trial.failure and trial.failure.kind == "lost"):
                self.observe(
                    trial.config, trial.seconds if id(trial) in valid else None, trial.code
                )

    def seed(self, others: Iterable[KernelRecord]) -> None:
        """Starts from the winners of other kernels: first those that differ only in their sizes."""
        own_family, own_sizes = _family(self.task.summary)
        relatives = []
        for other in others:
            if other.config.keys() == self.task.default().keys() and self._add(other.config):
                family, sizes = _family(other.summary)
                if family == own_family:
                    relatives.append((float(np.abs(sizes - own_sizes).sum()), other.config))
        self._first.extend(config for _, config in sorted(relatives, key=lambda r: r[0])[:3])

    def observe(self, config: Config, seconds: float | None, code: str | None = None) -> None:
        """Notes a trial's result; None is a failure."""
        self._taken.add(canonical(config))
        if (candidate := Candidate.of(self.task, config)) is None:
            return
        self.attempts, self._duplicates = self.attempts + 1, 0
        self.known_code |= {code} if code else set()
        if seconds is None:
            self._failed.append(candidate)
        else:
            self.measured.append((candidate, seconds))
            self.measured.sort(key=lambda pair: pair[1])

    def observe_duplicate(self) -> None:
        self._duplicates += 1

    def examples(self) -> Samples:
        """For the model, to which a failure is just a slow candidate."""
        slow = 2 * self.measured[-1][1] if self.measured else 1.0
        return self.measured[:256] + [(candidate, slow) for candidate in self._failed[:64]]

    def propose(self, count: int, model: CostModel) -> list[Config]:
        """Up to `count` configs that were never offered before."""
        offers: list[Config] = []

        def offer(config: Config) -> None:
            if len(offers) < count and (key := canonical(config)) not in self._taken:
                self._taken.add(key)
                offers.append(config)

        while self._first and len(offers) < count:
            offer(self._first.popleft())
        while self.attempts and len(offers) < count and self._rivals:
            offer(self._rivals.popleft())
        for _ in range(count - len(offers)):
            if self._rng.random() < self._explore:
                offer(self.task.sample(self._rng))
        if len(offers) < count:
            ranked, neighbours = self._evolve(model, count + 1)
            anywhere, nearby = iter(ranked), (c for c in ranked if c.key in neighbours)
            for turn in range(self.attempts, self.attempts + 2 * len(ranked)):
                # The model cannot know what it has never seen, so every third offer stays
                # beside the best measured configs, and every eighth is a wild card.
                pick = next(nearby if turn % 3 == 2 else anywhere, None)
                if turn % 8 == 7:
                    pick = self._rng.choice(ranked[: max(len(ranked) // 3, 1)])
                if pick and len(offers) < count:
                    offer(pick.config)
        self._dry = not offers
        return offers

    def _add(self, config: Config) -> bytes | None:
        if (key := canonical(config)) in self._taken:
            return None
        if key not in self._pool:
            if (candidate := Candidate.of(self.task, config)) is None:
                return None
            self._pool[key] = candidate
        return key

    def _children(self, parents: list[Config], count: int) -> set[bytes | None]:
        weights = [1 / rank for rank in range(1, len(parents) + 1)]
        chosen = self._rng.choices(parents, weights, k=_CHILDREN * count)
        return {self._add(self.task.mutate(parent, self._rng)) for parent in chosen}

    def _evolve(self, model: CostModel, count: int) -> tuple[list[Candidate], set[bytes | None]]:
        """The pool, best first, and the keys of those one step from a leader."""
        self._pool = {key: c for key, c in self._pool.items() if key not in self._taken}
        for _ in range(_FRESH_SAMPLES * count * (1 if self.attempts > 1 else 4)):
            self._add(self.task.sample(self._rng))
        leaders = [candidate.config for candidate, _ in self.measured[:3]]
        neighbours = self._children(leaders or [self.task.default()], count)
        scores: dict[bytes, float] = {}
        ranked: list[Candidate] = []
        for generation in range(_GENERATIONS):
            if generation and ranked:
                self._children([candidate.config for candidate in ranked[:8]], count)
            if new := [c for key, c in self._pool.items() if key not in scores]:
                scores.update(zip((c.key for c in new), model.predict(new), strict=True))
            ranked = sorted(self._pool.values(), key=lambda candidate: scores[candidate.key])
        self._pool = {candidate.key: candidate for candidate in ranked[:_KEPT]}
        return _diversified(ranked, scores), neighbours


def _diversified(ranked: list[Candidate], scores: dict[bytes, float]) -> list[Candidate]:
    """Moves back configs that the model cannot tell from a better one: they teach it least."""
    repeats: dict[float, int] = {}
    adjusted = {}
    for candidate in ranked:
        level = round(scores[candidate.key], 3)
        repeats[level] = repeats.get(level, -1) + 1
        adjusted[candidate.key] = scores[candidate.key] + 0.03 * repeats[level]
    return sorted(ranked, key=lambda candidate: adjusted[candidate.key])


def _family(summary: str) -> tuple[str, np.typing.NDArray[np.float64]]:
    """A summary without its numbers, and their logarithms."""
    return re.sub(r"\d+", "#", summary), np.log1p([float(n) for n in re.findall(r"\d+", summary)])
