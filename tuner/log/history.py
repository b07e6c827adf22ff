"""What a log knows about one target on one device."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from tuner.log.records import Config, KernelRecord, Measured, Record, StepRecord, canonical

SizeValues = tuple[int, ...]


class Choice(msgspec.Struct, frozen=True):
    """With a program and a target, this decides the code. What is left out takes its default."""

    sizes: SizeValues = ()
    fusion: Config | None = None
    configs: dict[str, Config] = {}


class History:
    def __init__(
        self, records: Sequence[Record], target: dict[str, Any], device: str | None
    ) -> None:
        self._records = records
        self.target, self.device = msgspec.json.decode(canonical(target)), device
        self.trials: dict[tuple[str, SizeValues], list[KernelRecord]] = defaultdict(list)
        self._steps: list[StepRecord] = []
        for record in records:
            if (
                isinstance(record, Measured)
                and record.device == device
                and record.target == self.target
            ):
                if isinstance(record, StepRecord):
                    self._steps.append(record)
                else:
                    self.trials[record.kernel, record.sizes].append(record)

    def best_step(self, program: str, sizes: SizeValues | None) -> StepRecord | None:
        steps = [s for s in self._steps if s.program == program and sizes in (None, s.sizes)]
        return best_step(steps) if steps else None

    def choice(self, program: str, sizes: SizeValues | None) -> Choice:
        """The best run's winner; failing that, the best trial of each kernel."""
        if step := self.best_step(program, sizes):
            return Choice(step.sizes, step.fusion, step.configs)
        if sizes is None:
            own = [r for trials in self.trials.values() for r in trials if r.program == program]
            sizes = max(own, key=lambda record: record.date).sizes if own else ()
        ranked = (ranking(trials) for (_, at), trials in self.trials.items() if at == sizes)
        return Choice(sizes, None, {best[0].kernel: best[0].config for best in ranked if best})

    def why_nothing_for(self, program: str, kernel: str, sizes: SizeValues) -> str:
        if self.trials.get((kernel, sizes)):
            return "the log has no valid trial of it that this program can use"
        own = [r for r in self._records if isinstance(r, Measured) and r.program == program]
        for_target = [record for record in own if record.target == self.target]
        on_device = [record for record in for_target if record.device == self.device]
        if own and not for_target:
            return f"it was tuned for another target ({canonical(own[-1].target).decode()})"
        if for_target and not on_device:
            return f"it was tuned on another device ({for_target[-1].device})"
        if on_device and all(record.sizes != sizes for record in on_device):
            return f"it was tuned at other sizes {on_device[-1].sizes}"
        return "the log has no record of it"


def best_step(steps: Sequence[StepRecord]) -> StepRecord:
    """Runs are compared by speed-up, which cancels how busy the machine was during each."""
    newest = max(steps, key=lambda step: step.date)
    rivals = [s for s in steps if s.sizes == newest.sizes and s.versions == newest.versions]
    return max(rivals, key=lambda step: step.speedup)


def ranking(trials: Iterable[KernelRecord]) -> list[KernelRecord]:
    """The valid trials of one kernel, fastest first. A config that was ever wrong is not valid."""
    trials = list(trials)
    wrong = {canonical(t.config) for t in trials if t.failure and t.failure.kind == "wrong"}
    valid = (
        t
        for t in trials
        if t.times and not t.failure and not (wrong and canonical(t.config) in wrong)
    )
    return sorted(valid, key=lambda trial: trial.seconds)
