import numpy as np
import pytest
import sparse_programs as programs
from cuda_tools import needs_nvcc, plan_of, source_of
from scan_programs import derivatives
from schedule_tools import assert_same
from sparse_programs import ON_EVERY_TARGET

from benchmarks.ragged import RAGGED
from schedules.cuda.emit.toolchain import with_nvcc
from schedules.cuda.ragged import Ragged
from schedules.nests.masks import live_points
from schedules.work import Sizes


@pytest.mark.parametrize(("seed", "name"), list(enumerate(ON_EVERY_TARGET)))
@pytest.mark.sweep
def test_values_and_gradients_are_pytorchs(run, name, seed):
    inputs, outputs, arrays, expected = derivatives(ON_EVERY_TARGET[name], "float32", 1)
    assert_same(run(inputs, outputs, arrays, seed % 3 or None), expected, 1e-4)


def test_a_few_long_ranges(run):
    case = programs.segments("exp", np.array([0, 30]), np.array([70, 50]), 70)
    inputs, outputs, arrays, expected = derivatives(case, "float32", 1)
    assert_same(run(inputs, outputs, arrays), expected, 1e-4)


@pytest.mark.parametrize("name", ["csr_aggregate", "graph_attention", "segment_max"])
def test_no_kernel_visits_every_edge_for_every_row(name):
    for task in plan_of(*RAGGED[name].step()).tasks:
        for nest in task.group.nests:
            ragged = Ragged.of(nest, Sizes())
            assert live_points(nest.axes, ragged.bounds if ragged else [], Sizes()) <= 200_000 * 64


@needs_nvcc
@pytest.mark.parametrize("name", ["csr_aggregate", "expert_matmul", "nearest_eight"])
def test_the_workloads_compile(name):
    assert with_nvcc(source_of(plan_of(*RAGGED[name].step(RAGGED[name].cuda))), "sm_90")[0]
