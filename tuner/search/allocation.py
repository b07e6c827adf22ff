"""Spreads a run's trials over the ways to fuse a program, and over the kernels of each."""

import contextlib
import itertools
import math
import random
from collections import Counter

from schedules import Machine, Plan, Program
from schedules.task import ConfigError
from tuner.building.plans import plan_for
from tuner.log.history import Choice, History, SizeValues, ranking
from tuner.log.records import Config, canonical
from tuner.search.evolution import KernelSearch
from tuner.search.learned_model import CostModel

_MAX_PLANS = 24


class Strategy:
    def __init__(
        self,
        program: Program,
        machine: Machine,
        sizes: SizeValues,
        history: History,
        seed: int,
        explore: float,
    ) -> None:
        self._program, self._machine, self._sizes, self._history = program, machine, sizes, history
        self._seed, self._explore = seed, explore
        self._model = CostModel()
        self._winners = [
            best[0] for trials in history.trials.values() if (best := ranking(trials))
        ][-256:]
        self.searches: dict[str, KernelSearch] = {}
        self.plans: list[Plan] = []  # the default comes first
        self._homes: dict[str, Plan] = {}
        self._fusions: set[bytes] = set()
        self._add_plan(None)
        if step := history.best_step(program.key, sizes):
            with contextlib.suppress(ConfigError):
                self._add_plan(step.fusion)

    def _add_plan(self, fusion: Config | None) -> None:
        if canonical(fusion) in self._fusions:
            return
        self._fusions.add(canonical(fusion))
        plan = plan_for(self._program, self._machine, self._sizes, fusion)
        self._fusions.add(canonical(plan.fusion))
        if any(_kernels(plan) == _kernels(other) for other in self.plans):
            return
        self.plans.append(plan)
        for task in plan.tasks:
            if task.key not in self.searches:
                search = KernelSearch(
                    task, random.Random(f"{self._seed} {task.key}"), self._explore
                )
                search.resume(self._history.trials.get((task.key, self._sizes), []))
                search.seed(self._winners)
                self.searches[task.key], self._homes[task.key] = search, plan

    def _seconds(self, plan: Plan) -> float:
        """Kernels not yet measured count at their estimate, scaled as the measured ones suggest."""
        known = [search for search in self.searches.values() if search.best]
        scale = sum(s.seconds for s in known) / max(sum(s.estimate for s in known), 1e-9) or 1.0
        searches = [self.searches[task.key] for task in plan.tasks]
        return sum(search.seconds * (1 if search.best else scale) for search in searches)

    def _is_measured(self, plan: Plan) -> bool:
        return all(self.searches[task.key].best for task in plan.tasks)

    def _leader(self) -> Plan:
        return min(filter(self._is_measured, self.plans), key=self._seconds, default=self.plans[0])

    def _priorities(self, progress: float) -> dict[str, float]:
        """What each kernel stands to gain. Rival plans must come ever closer to stay in."""
        leader = self._leader()
        priorities: dict[str, float] = {}
        for plan in self.plans:
            behind = self._seconds(plan) / max(self._seconds(leader), 1e-9)
            reach = (0.6 if self._is_measured(plan) else 1.0) * max(1 - progress / 0.7, 0.05)
            closeness = 1.0 if plan is leader else min(1 - (behind - 1) / reach, 1) / 2
            for key, count in _kernels(plan).items() if closeness > 0 else ():
                search = self.searches[key]
                seconds = search.seconds if math.isfinite(search.seconds) else search.estimate
                # A first trial also tells what the whole plan is worth.
                gain = (
                    count * seconds
                    if search.attempts
                    else min(self._seconds(plan), 20 * count * seconds)
                )
                priorities[key] = max(priorities.get(key, 0), closeness * gain)
        return {key: gain for key, gain in priorities.items() if not self.searches[key].exhausted}

    def next_batch(self, size: int, progress: float) -> list[tuple[str, Choice]]:
        """Kernels with a config to try for each; none once the space is used up."""
        leader = self._leader()
        if progress < 0.5 and self._is_measured(leader):
            for knob, choices in leader.fusion_knobs.items():
                for choice in choices if len(self.plans) < _MAX_PLANS else ():
                    self._add_plan(leader.fusion | {knob: choice})
        self._model.fit(search.examples() for search in self.searches.values())
        while priorities := self._priorities(progress):
            shares: Counter[str] = Counter()
            for _ in range(size):
                worth = {
                    key: gain / (1 + self.searches[key].attempts + shares[key])
                    for key, gain in priorities.items()
                }
                shares[max(worth, key=worth.__getitem__)] += 1
            offers = [
                [
                    (key, Choice(self._sizes, self._homes[key].fusion, {key: config}))
                    for config in self.searches[key].propose(count, self._model)
                ]
                for key, count in shares.items()
            ]
            if batch := [offer for row in itertools.zip_longest(*offers) for offer in row if offer]:
                return batch
        return []

    def default(self) -> Choice:
        plan = self.plans[0]
        return Choice(self._sizes, plan.fusion, {task.key: task.default() for task in plan.tasks})

    def finalists(self) -> list[Choice]:
        """The best configs of the best plan, then those that noise may have cost the lead."""
        leader = self._leader()
        rivals = [p for p in self.plans if p is not leader and self._is_measured(p)]
        close = [p for p in rivals if self._seconds(p) < 1.15 * self._seconds(leader)]
        runner_up = sorted(close, key=self._seconds)[:1]
        return [self._choice(p, 0) for p in (leader, *runner_up)] + [self._choice(leader, 1)]

    def _choice(self, plan: Plan, rank: int) -> Choice:
        configs = {}
        for task in plan.tasks:
            search = self.searches[task.key]
            close = [
                c.config for c, time in search.measured[: rank + 1] if time < 1.1 * search.seconds
            ]
            configs[task.key] = close[-1] if close else task.default()
        return Choice(self._sizes, plan.fusion, configs)


def _kernels(plan: Plan) -> Counter[str]:
    return Counter(task.key for task in plan.tasks)
