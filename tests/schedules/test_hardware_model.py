import dataclasses
import importlib
import random
import runpy
from pathlib import Path

import pytest
from msgspec.structs import replace

import tuner
from schedules.cpu.model.constants import FITTED
from tuner.log import logfile
from tuner.search.train_model import logged_groups

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_fitted_number_is_used(kind):
    source = "".join(path.read_text() for path in (ROOT / "schedules" / kind).rglob("*.py"))
    record = importlib.import_module(f"schedules.{kind}.model.constants").FITTED
    assert [name for name in dataclasses.asdict(record) if f"FITTED.{name}" not in source] == []


def test_refitting_finds_a_machine_whose_loops_are_slow(tmp_path, monkeypatch):
    shipped, log, rng = ROOT / "logs" / "swiglu.jsonl", tmp_path / "log", random.Random(0)
    program, trial = tuner.read_log(shipped)[:2]
    task, _ = logged_groups(shipped, "cpu")[0]
    logfile.append(log, program)
    with monkeypatch.context() as patch:
        patch.setattr(FITTED, "loop_turn", 20.0)
        task.forget_estimates()
        for config in (task.sample(rng) for _ in range(12)):
            logfile.append(log, replace(trial, config=config, times=[task.estimate(config)]))
    before = dataclasses.asdict(FITTED)
    moved, old_error, new_error = runpy.run_path(ROOT / "benchmarks/fit_hardware_model.py")["fit"](
        [log], "cpu"
    )
    assert moved["loop_turn"] > 5 and new_error < old_error / 2
    assert dataclasses.asdict(FITTED) == before
