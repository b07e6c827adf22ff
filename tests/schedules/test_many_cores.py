"""Plans for machines that are larger than the one that runs the tests."""

import functools
import math

import pytest
from masked import MASKED
from workloads import WORKLOADS

from schedules import Machine, Plan, Program
from schedules.code.statements import Grid, nested_in
from schedules.work import Sizes

ALL = WORKLOADS | MASKED
TARGETS = {16: "skylake-avx512", 64: "znver3"}
COMPUTE_BOUND = {"l1_distance", "gauss_matvec", "log_matmul", "capsule_conv", "matmul"}
COMPUTE_BOUND |= {"conv3x3", "conv_stride2", "attention"}


def plan_on(name, cores, mcpu):
    machine = Machine.of({"kind": "llvm", "mcpu": mcpu, "num-cores": cores})
    return Plan(Program.from_te(*ALL[name].step(ALL[name].large)), machine)


def seconds_of(plan):
    return [task.estimate(task.default()) for task in plan.tasks]


def grids_in(statement):
    own = [statement] if isinstance(statement, Grid) else []
    return functools.reduce(list.__add__, map(grids_in, nested_in(statement)), own)


@pytest.mark.sweep("conv3x3-64", "layer_norm-16")
@pytest.mark.parametrize("cores", TARGETS)
@pytest.mark.parametrize("name", ALL)
def test_the_work_is_shared_out(name, cores):
    plan = plan_on(name, cores, TARGETS[cores])
    seconds, sizes = seconds_of(plan), Sizes()

    for task, own in zip(plan.tasks, seconds, strict=True):
        if own > sum(seconds) / 10:  # no stage that matters is serial or uneven
            units = [sizes.points(grid.vars) for grid in grids_in(task.lower(task.default()))]
            assert units, task.summary
            assert max(n / (cores * math.ceil(n / cores)) for n in units) >= 0.7, task.summary

    if name in COMPUTE_BOUND:
        assert sum(seconds_of(plan_on(name, 1, TARGETS[cores]))) / sum(seconds) >= 0.7 * cores


@pytest.mark.sweep("conv3x3-64", "causal_attention-16")
@pytest.mark.parametrize("cores", TARGETS)
@pytest.mark.parametrize("name", ALL)
def test_scratch_does_not_outgrow_the_arguments(name, cores, request):
    if name == "soft_nearest" or (cores == 64 and name in {"attention", *MASKED}):
        request.applymarker(pytest.mark.xfail(reason="fewer independent chains than cores"))
    plan = plan_on(name, cores, TARGETS[cores])

    arguments = sum(map(Sizes().bytes, plan.program.inputs + plan.program.outputs))
    assert plan.scratch_bytes() <= 3 * arguments + cores * 2 * plan.machine.l2_bytes
