import pytest
from cuda_tools import needs_nvcc, plan_of, source_of
from numpy.testing import assert_allclose
from scan_programs import ASSOCIATIVE, CASES, derivatives, longer
from schedule_tools import assert_same

from benchmarks.scans import SCANS
from schedules.cuda.emit.toolchain import with_nvcc


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES)))
@pytest.mark.sweep
def test_values_and_gradients_are_pytorchs(run, name, seed):
    inputs, outputs, arrays, expected = derivatives(CASES[name], "float32", 1)
    for ours, theirs in zip(run(inputs, outputs, arrays, seed % 3 or None), expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("slices", [0, 2])
@pytest.mark.parametrize("name", ["selective", "cell"])
def test_checkpoints_in_one_launch_and_in_many(device, name, slices):
    inputs, outputs, arrays, expected = derivatives(longer(name), "float32", 1)
    plan = plan_of(inputs, outputs, device[0], checkpoints=8)
    scans = (task for task in plan.tasks if task.summary.startswith("scan"))
    configs = {task.key: {"threads": 32, "slices": slices} for task in scans}
    assert_same(device[1](plan, configs)(arrays), expected, 1e-4)


def test_chunks(run):
    inputs, outputs, arrays, expected = derivatives(ASSOCIATIVE["cumsum"](2243), "float32", 1)
    assert_same(run(inputs, outputs, arrays), expected, 1e-5)


@pytest.mark.parametrize("name", ["gated_recurrence", "selective_scan", "gated_cell", "ctc"])
def test_a_state_that_fits_a_block_is_one_launch(name):
    inputs, output = SCANS[name].applied(SCANS[name].cuda)
    plan = plan_of(inputs, [output])
    assert {task.default()["slices"] > 0 for task in plan.tasks if "scan" in task.summary} == {True}
    assert "__shared__" in source_of(plan)


@needs_nvcc
def test_the_workloads_compile():
    for name in "selective_scan", "wave":
        assert with_nvcc(source_of(plan_of(*SCANS[name].step(SCANS[name].cuda))), "sm_90")[0]
