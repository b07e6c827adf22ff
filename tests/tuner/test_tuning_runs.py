import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import numpy as np
import pytest
from tuning_helpers import (
    HERE,
    PRELUDE,
    assert_multiplies,
    distance_step,
    environment,
    is_gone,
    normal,
    product,
    run_python,
    trials_in,
    wait_until,
    workers_under,
)
from tvm import te

import adjoint
import tuner
from tuner.log.records import StepRecord, canonical
from tuner.workers import pool

FAULTY = [sys.executable, str(HERE / "faulty_worker.py")]


@pytest.fixture
def inject(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "COMMAND", FAULTY)
    monkeypatch.setenv("FAULTS", str(tmp_path / "faults"))
    return lambda *faults: (tmp_path / "faults").write_text("\n".join(faults))


def test_a_run_logs_its_trials_and_its_winner(tuned):
    kernel, log = tuned
    assert_multiplies(kernel)
    trials = trials_in(log)
    assert len(trials) == kernel.tuning.trials == 8
    assert all(trial.times and not trial.failure for trial in trials)
    assert len({canonical(trial.config) for trial in trials}) == 8
    assert sum(trial.default for trial in trials) == len({trial.kernel for trial in trials})
    assert isinstance(tuner.read_log(log)[-1], StepRecord)
    assert kernel.tuning.tuned_seconds <= kernel.tuning.default_seconds
    assert not workers_under()


def test_a_new_process_rebuilds_the_same_code(tuned, tmp_path):
    kernel, log = tuned
    source = run_python(
        "from tuning_helpers import *\n"
        f"print(tuner.compile(*product(), log={str(log)!r}).source())",
        TE_ADJOINT_CACHE=str(tmp_path),
    )
    assert source.strip() == kernel.source().strip()


def test_resuming_measures_nothing_twice(tuned, log_copy):
    before = log_copy.read_bytes()
    assert tuner.tune(*product(), trials=0, log=log_copy).source() == tuned[0].source()
    assert log_copy.read_bytes() == before
    tuner.tune(*product(), trials=4, log=log_copy, workers=1)
    assert log_copy.read_bytes().startswith(before)
    trials = trials_in(log_copy)
    assert len({(trial.kernel, canonical(trial.config)) for trial in trials}) == len(trials) == 12
    assert not {trial.code for trial in trials[:8]} & {trial.code for trial in trials[8:]}


def test_a_training_step():
    kernel = tuner.tune(*distance_step(), trials=10)
    a, b, head = normal((40, 24), (56, 24), (40, 56))
    difference = a[:, None] - b
    slope = np.sign(difference) * head[..., None]
    for result, right in zip(
        kernel(a, b, head), [abs(difference).sum(2), slope.sum(1), -slope.sum(0)], strict=True
    ):
        np.testing.assert_allclose(result, right, atol=1e-4)
    assert not kernel.tuning.failures


def test_symbolic_shapes_and_index_inputs(tmp_path):
    table, ids = te.placeholder((50, 16), name="table"), te.placeholder((te.var("n"),), "int64")
    step = tuner.training_step(
        [table, ids], te.compute((ids.shape[0], 16), lambda i, j: te.log(table[ids[i], j]))
    )
    with pytest.raises(ValueError, match="pass sizes="):
        tuner.tune(*step)
    tuned = tuner.tune(*step, sizes={"n": 300}, trials=4, log=tmp_path / "log", workers=1)
    assert not tuned.tuning.failures
    kernel = tuner.compile(*step, log=tmp_path / "log")
    assert kernel.origins == tuned.origins
    _, gradient = kernel(
        np.full((50, 16), 2, "float32"), np.array([3, 3, 7]), np.ones((3, 16), "float32")
    )
    np.testing.assert_array_equal(gradient[:, 0], np.bincount([3, 3, 7], minlength=50) / 2)


def test_examples_stand_in_for_random_inputs():
    x = te.placeholder((te.var("n"),))
    y = te.compute(x.shape, lambda i: te.log(x[i] - 50))
    with pytest.raises(tuner.TuningError, match="pass them as `examples`"):
        tuner.tune([x], [y], sizes={"n": 99}, trials=1)
    kernel = tuner.tune([x], [y], examples=[np.arange(51, 150, dtype="float32")], trials=1)
    assert kernel.tuning.trials == 1 and not kernel.tuning.failures


def test_faulty_candidates_are_recorded_and_never_win(inject, tmp_path):
    inject("none", "wrong", "partial", "instant", "crash", "hang", "unbuildable")
    kernel = tuner.tune(*product(), trials=8, log=tmp_path / "log", workers=1)
    trials = trials_in(tmp_path / "log")
    kinds = [trial.failure and trial.failure.kind for trial in trials]
    assert kinds == [None, "wrong", "wrong", "wrong", "crash", "timeout", "build", None]
    assert "Segmentation fault" in trials[4].failure.message
    assert kernel.origins[0].config in (trials[0].config, trials[-1].config)
    assert_multiplies(kernel)
    assert not workers_under()


def test_no_valid_candidate_is_a_prompt_error(inject):
    inject("wrong", *["unbuildable"] * 500)
    with pytest.raises(
        tuner.TuningError, match=r"commonest cause \(7 of 8\) was build: .*injected"
    ):
        tuner.tune(*product(), trials=500, workers=1)


def test_running_out_of_time_with_nothing_measured_is_an_error():
    with pytest.raises(tuner.TuningError, match="raise `seconds`"):
        tuner.tune(*product(), seconds=0.01)
    assert not workers_under()


def test_seconds_ends_a_run_even_while_a_candidate_hangs(inject):
    inject("none", *["hang"] * 100)
    start = time.monotonic()
    assert_multiplies(tuner.tune(*product(), seconds=15, workers=1))
    assert time.monotonic() - start < 60 and not workers_under()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_script_keeps_its_records_and_leaves_no_worker(inject, tmp_path, how):
    inject("none", "none", "hang")
    script, log = tmp_path / "no_main_guard.py", tmp_path / "log"
    script.write_text(
        f"{PRELUDE}from tuning_helpers import *\n"
        f"from tuner.workers import pool; pool.COMMAND = {FAULTY!r}\n"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"tuner.tune(*product(), log={str(log)!r}, workers=1)"
    )
    with subprocess.Popen(
        [sys.executable, script], env=environment(), stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until((tmp_path / "faults.hanging").exists)
            (worker,) = workers_under(process.pid)
            process.send_signal(how)
            assert process.wait(30) != 0
        finally:
            process.kill()
    wait_until(lambda: is_gone(worker), 10)
    assert len(trials_in(log)) == 2


def test_two_tuners_share_one_log(tmp_path):
    log = tmp_path / "log"
    script = "from tuning_helpers import *; tuner.tune(*product(), trials=6, seed={}, log={!r})"
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run_python, [script.format(seed, str(log)) for seed in (1, 2)]))
    assert len(trials_in(log)) == 12
    assert sum(isinstance(record, StepRecord) for record in tuner.read_log(log)) == 2
    kernel = tuner.compile(*product(), log=log)
    assert not kernel.origins[0].fallback
    assert_multiplies(kernel)


def test_tuning_in_a_notebook(tmp_path):
    cells = [
        f"{PRELUDE}from tuning_helpers import *",
        "kernel = tuner.tune(*product(), trials=3, log='log')",
        "assert_multiplies(kernel); print(kernel.tuning.trials, workers_under())",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=300).execute(cwd=tmp_path, env=environment())
    assert notebook.cells[-1].outputs[0].text.strip() == "3 []"
    assert len(trials_in(tmp_path / "log")) == 3


def test_a_giant_jacobian_is_refused():
    (a, b), (c,) = product(200, 200, 200)
    with pytest.raises(ValueError, match="head"):
        tuner.tune([a, b], list(adjoint.differentiate(c, [a])))


@pytest.mark.parametrize(
    "mistake",
    [
        {"trials": -1},
        {"trials": 2.5},
        {"seconds": 0},
        {"workers": 0},
        {"sizes": {"n": 3}},
        {"explore": 2},
    ],
)
def test_bad_arguments(mistake):
    with pytest.raises(ValueError, match=next(iter(mistake))):
        tuner.tune(*product(), **mistake)
