"""One tuning run: measures what the strategy proposes within a budget, and logs it."""

import datetime
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from schedules import Machine, Program
from tuner.building.compiler import configs_of, kernel_for, resolve
from tuner.errors import TuningError
from tuner.log import logfile
from tuner.log.history import Choice, History
from tuner.log.records import (
    FORMAT,
    Failure,
    KernelRecord,
    ProgramRecord,
    Record,
    StepRecord,
    versions,
)
from tuner.runtime.provenance import Outcome
from tuner.runtime.signature import Signature
from tuner.search.budget import Budget
from tuner.search.finalists import hold_final
from tuner.workers.messages import Job, Reply, Trial
from tuner.workers.pool import Pool

_PATIENCE = 8  # failures in a row, from the start, before giving up


@dataclass
class Run:
    job: Job
    program: Program
    machine: Machine
    device: str
    pool: Pool
    path: Path | None
    records: list[Record]
    budget: Budget
    progress: Callable[[Outcome], None] | None

    def __post_init__(self) -> None:
        self.outcome = Outcome((self.program.key, self.job.sizes, self.machine.target, self.device))
        self.failures: list[Failure] = []

    def find_best(self, explore: float) -> Choice:
        from tuner.search.allocation import Strategy

        self._strategy = Strategy(
            self.program, self.machine, self.job.sizes, self._history(), self.job.seed, explore
        )
        if not any(
            isinstance(r, ProgramRecord) and r.program == self.program.key for r in self.records
        ):
            name, signature = str(self.program.output_names[0]), str(Signature.of(self.program))
            self._write(
                ProgramRecord(
                    format=FORMAT,
                    program=self.program.key,
                    name=name,
                    signature=signature,
                    graph=self.job.graph,
                )
            )
        build_seconds = 0.0
        if math.isfinite(self.budget.end):
            build_seconds = self._time_a_build()
        self._search(build_seconds)
        if self.path:
            self.records = logfile.read_log(self.path)  # with what other runs have added
        if self.outcome.trials or not self._history().best_step(self.program.key, self.job.sizes):
            self._final(build_seconds)
        history = self._history()
        if step := history.best_step(self.program.key, self.job.sizes):
            self.outcome.default_seconds = step.default_seconds
            self.outcome.tuned_seconds = step.seconds
        return history.choice(self.program.key, self.job.sizes)

    def _history(self) -> History:
        return History(self.records, self.machine.target, self.device)

    def _time_a_build(self) -> float:
        """Tells how much time to keep for the final, which then finds the default in the cache."""
        started = time.monotonic()
        kernel_for(self.program, self.machine, self._strategy.default())
        return max(time.monotonic() - started, 0.15 * len(self._strategy.plans[0].tasks))

    def report(self, finished: bool = False) -> Outcome:
        outcome, budget = self.outcome, self.budget
        outcome.wall_seconds = time.monotonic() - budget.start
        spent = (
            outcome.trials / max(budget.trials, 1),
            outcome.wall_seconds / (budget.end - budget.start),
        )
        outcome.fraction = 1.0 if finished else min(max(spent), 1.0)
        if self.progress:
            self.progress(outcome)
        return outcome

    def _search(self, build_seconds: float) -> None:
        deadline = self.budget.end - 2 * build_seconds - 0.3  # the rest is for the final
        searches, pace = self._strategy.searches, 0.0

        def trials_of(batch: list[tuple[str, Choice]]) -> Iterator[Trial]:
            for key, choice in batch:
                if time.monotonic() + pace < deadline or not self.outcome.trials:
                    yield Trial(
                        choice, key, searches[key].best, frozenset(searches[key].known_code)
                    )

        while self.outcome.trials < self.budget.trials and (
            time.monotonic() + pace < deadline
            or (not self.outcome.trials and self.budget.left() > 0)
        ):
            size = min(max(6, 2 * len(self.pool.seats)), self.budget.trials - self.outcome.trials)
            if not (batch := self._strategy.next_batch(int(size), self.report().fraction)):
                break
            gaps, last = [], time.monotonic()
            cutoff = self.budget.end - (build_seconds if self.outcome.trials else 0)
            for trial, reply in self.pool.run(trials_of(batch), cutoff):
                self._note(trial, reply)
                gaps.append(time.monotonic() - last)
                last = time.monotonic()
                if self.outcome.trials > len(gaps):  # the first batch also waits for start-up
                    pace = statistics.fmean(gaps)
                if len(self.failures) >= _PATIENCE:
                    self._require_a_result()
        if self.budget.trials:
            self._require_a_result()

    def _require_a_result(self) -> None:
        if any(search.best for search in self._strategy.searches.values()):
            return
        if not self.failures and self.budget.left() <= 0:
            raise TuningError("the time ran out before any candidate was measured: raise `seconds`")
        logged = [r.failure for r in self.records if isinstance(r, KernelRecord) and r.failure]
        if failures := self.failures or logged:
            raise TuningError(f"no candidate was valid; {_commonest(failures)}")

    def _note(self, trial: Trial, reply: Reply) -> None:
        assert trial.kernel
        search, config = self._strategy.searches[trial.kernel], trial.choice.configs[trial.kernel]
        if not reply.times and not reply.failure:
            search.observe_duplicate()
            return
        if reply.phase == "start" or (
            reply.phase == "reference" and trial.choice.fusion == self._strategy.plans[0].fusion
        ):
            raise reply.as_fatal_error()
        record = KernelRecord(
            **self._context(trial.choice),
            times=reply.times[0] if reply.times else [],
            kernel=trial.kernel,
            summary=search.task.summary,
            config=config,
            default=config == search.task.default(),
            code=reply.code,
            failure=reply.failure,
        )
        self._write(record)
        self.outcome.trials += 1
        if reply.failure:
            self.failures.append(reply.failure)
            self.outcome.failures[reply.failure.kind] += 1
        if not (reply.failure and reply.failure.kind == "lost"):
            search.observe(config, record.seconds if record.times else None, reply.code)
        self.report()

    def _final(self, build_seconds: float) -> None:
        entrants = self._strategy.finalists()
        if step := self._history().best_step(self.program.key, self.job.sizes):
            earlier = Choice(step.sizes, step.fusion, step.configs)
            plan, origins = resolve(self.program, self.machine, earlier)
            entrants.insert(1, Choice(step.sizes, plan.fusion, configs_of(origins)))
        default, failures = self._strategy.default(), self.outcome.failures
        if verdict := hold_final(
            default, entrants, self.pool, self.budget, build_seconds, failures
        ):
            winner, times, default_times = verdict
            self._write(
                StepRecord(
                    **self._context(winner),
                    times=times,
                    configs=winner.configs,
                    default_times=default_times,
                )
            )

    def _context(self, choice: Choice) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "program": self.program.key,
            "target": self.machine.target,
            "device": self.device,
            "versions": versions(),
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "sizes": choice.sizes,
            "fusion": choice.fusion,
        }

    def _write(self, record: Record) -> None:
        if self.path:
            logfile.append(self.path, record)
        self.records.append(record)


def _commonest(failures: Sequence[Failure]) -> str:
    ((kind, count),) = Counter(failure.kind for failure in failures).most_common(1)
    ((example, _),) = Counter(f for f in failures if f.kind == kind).most_common(1)
    return f"the commonest cause ({count} of {len(failures)}) was {example}"
