"""The records in logs/ still open and still describe schedules of today's kernels."""

from pathlib import Path

import pytest

import schedules
import tuner
from benchmarks.masked import MASKED
from benchmarks.ragged import RAGGED
from benchmarks.scans import SCANS
from benchmarks.workloads import WORKLOADS
from tuner.log.records import StepRecord

LOGS = Path(__file__).parent.parent / "logs"
TUNED = WORKLOADS | SCANS | MASKED | RAGGED


@pytest.mark.parametrize("name", TUNED)
def test_the_best_record_of_a_workload_applies(name):
    program = schedules.Program.from_te(*TUNED[name].step())
    records = tuner.read_log(LOGS / f"{name}.jsonl")
    steps = [r for r in records if isinstance(r, StepRecord) and r.program == program.key]

    assert steps
    for step in steps:
        plan = schedules.Plan(program, schedules.Machine.of(step.target), step.fusion)
        assert {task.key for task in plan.tasks} == step.configs.keys()
        assert all(task.estimate(step.configs[task.key]) > 0 for task in plan.tasks)
