"""Retrains the shipped cost model from tuning logs."""

from collections import defaultdict
from typing import Any

from schedules import Machine, Plan, learned
from schedules.task import ConfigError, Task
from tuner.building.plans import plan_for
from tuner.files import PathLike, replacing
from tuner.log import program_text
from tuner.log.logfile import Logs, read_log
from tuner.log.records import KernelRecord, ProgramRecord, canonical
from tuner.search import boosting
from tuner.search.learned_model import Candidate, Samples


def logged_groups(logs: Logs, kind: str) -> list[tuple[Task, Samples]]:
    """Each kernel's trials that still apply, with features computed anew."""
    records = read_log(logs)
    programs = {r.program: r.graph for r in records if isinstance(r, ProgramRecord)}
    trials: dict[Any, list[KernelRecord]] = defaultdict(list)
    for record in records:
        if isinstance(record, KernelRecord) and record.times and record.program in programs:
            subject = record.kernel, record.sizes, record.device, canonical(record.target)
            trials[subject].append(record)
    groups: list[tuple[Task, Samples]] = []
    plans: dict[object, Plan] = {}
    for first, *rest in trials.values():
        if (machine := Machine.of(first.target)).kind != kind:
            continue
        try:
            if (key := (first.program, first.sizes, machine, canonical(first.fusion))) not in plans:
                program = program_text.restore(programs[first.program])
                plans[key] = plan_for(program, machine, first.sizes, first.fusion)
        except ConfigError:
            continue
        if task := next((task for task in plans[key].tasks if task.key == first.kernel), None):
            pairs = [(Candidate.of(task, r.config), r.seconds) for r in (first, *rest)]
            groups.append(
                (task, [(candidate, seconds) for candidate, seconds in pairs if candidate])
            )
    return groups


def train_model(logs: Logs, kind: str = "cpu", path: PathLike | None = None) -> int:
    """Replaces the shipped model of `kind`, or writes to `path`. Gives the trials used."""
    kernels = [
        [(task.terms(candidate.config), seconds) for candidate, seconds in group]
        for task, group in logged_groups(logs, kind)
        if len(group) > 2
    ]
    if not kernels:
        raise ValueError(f"the logs have no {kind} kernel with three or more valid trials")
    with replacing(path or learned.path_for(kind)) as draft:
        draft.write_bytes(canonical(boosting.train(kernels)._asdict()))
    learned.trees_for.cache_clear()
    return sum(map(len, kernels))
