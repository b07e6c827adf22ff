"""What logs say about each program, as data."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from tuner.log.history import SizeValues, best_step, ranking
from tuner.log.logfile import Logs, read_log
from tuner.log.records import (
    Config,
    KernelRecord,
    Measured,
    ProgramRecord,
    Record,
    StepRecord,
    canonical,
)


class KernelSummary(msgspec.Struct):
    kernel: str
    summary: str
    trials: int
    default_seconds: float | None
    best_seconds: float | None
    config: Config | None
    used: bool  # whether the winning fusion has this kernel


class Summary(msgspec.Struct):
    """One program at one size, for one target on one device."""

    program: str
    name: str
    signature: str
    target: dict[str, Any]
    device: str
    sizes: SizeValues
    trials: int
    failures: dict[str, int]
    default_seconds: float | None
    tuned_seconds: float | None
    kernels: list[KernelSummary]


def grouped(
    records: Sequence[Record],
) -> list[tuple[dict[str, list[KernelRecord]], StepRecord | None, Measured]]:
    """By program, size, target and device: each kernel's trials, the best step, any record."""
    groups: dict[Any, list[Measured]] = defaultdict(list)
    for record in records:
        if isinstance(record, Measured):
            subject = record.program, record.sizes, canonical(record.target), record.device
            groups[subject].append(record)
    result = []
    for group in groups.values():
        trials = defaultdict(list)
        for trial in group:
            if isinstance(trial, KernelRecord):
                trials[trial.kernel].append(trial)
        steps = [record for record in group if isinstance(record, StepRecord)]
        result.append((dict(trials), best_step(steps) if steps else None, group[0]))
    return result


def summarize(logs: Logs) -> list[Summary]:
    records = read_log(logs)
    programs = {record.program: record for record in records if isinstance(record, ProgramRecord)}
    summaries = []
    for trials, step, first in grouped(records):
        program = programs.get(first.program)
        failures = Counter(
            str(t.failure.kind) for group in trials.values() for t in group if t.failure
        )
        summaries.append(
            Summary(
                first.program,
                program.name if program else first.program,
                program.signature if program else "",
                first.target,
                first.device,
                first.sizes,
                sum(map(len, trials.values())),
                dict(failures),
                step.default_seconds if step else None,
                step.seconds if step else None,
                [_kernel_summary(group, step) for group in trials.values()],
            )
        )
    return summaries


def _kernel_summary(trials: list[KernelRecord], step: StepRecord | None) -> KernelSummary:
    valid, first = ranking(trials), trials[0]
    return KernelSummary(
        first.kernel,
        first.summary,
        len(trials),
        next((trial.seconds for trial in valid if trial.default), None),
        valid[0].seconds if valid else None,
        valid[0].config if valid else None,
        step is None or first.kernel in step.configs,
    )
