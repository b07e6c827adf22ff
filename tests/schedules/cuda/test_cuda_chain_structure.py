"""What the plans for tensor cores store, skip and keep in registers, at a GPU's sizes."""

import re

import pytest
from cuda_tools import H100, needs_nvcc, plan_of, source_of

import tuner
from benchmarks.masked import MASKED, qkv
from benchmarks.ragged import RAGGED
from benchmarks.workloads import WORKLOADS
from schedules.cuda.emit import toolchain
from schedules.cuda.task import ChainTask
from schedules.task import ConfigError

ALL = WORKLOADS | MASKED | RAGGED


def plan_for(name, dtype="bfloat16", shapes=None, target=H100):
    return plan_of(
        *tuner.training_step(*ALL[name].applied(shapes or ALL[name].cuda, dtype)), target
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_scratch_of_attention_is_linear_in_its_length(dtype):
    short, long = (
        plan_for("causal_attention", dtype, qkv(8, n)).scratch_bytes() for n in (6000, 60000)
    )
    assert short < 40e6 and long <= 10.1 * short


@pytest.mark.parametrize("name", [*MASKED, "packed_attention"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.sweep
def test_no_plane_is_stored_whole(name, dtype):
    plan = plan_for(name, dtype)
    plane = max(plan.sizes.elements(t) for stage in plan.program.stages for t in stage.outputs)
    assert plan.scratch_bytes() < 1.5 * plane  # bytes, for each point


def test_attention_and_its_gradients_take_three_passes():
    chains = [
        task.chain for task in plan_for("causal_attention").tasks if isinstance(task, ChainTask)
    ]
    assert [(len(chain.products), len(chain.writes)) for chain in chains] == [
        (1, 3),
        (2, 1),
        (2, 2),
    ]


@pytest.mark.parametrize("name", ["matmul", "conv3x3", "conv_stride2", "expert_matmul"])
def test_every_contraction_of_a_bfloat16_step_is_on_tensor_cores(name):
    assert sum(isinstance(task, ChainTask) for task in plan_for(name).tasks) == 3


def test_a_result_is_rounded_in_the_kernel_that_sums_it():
    assert plan_for("matmul").scratch_bytes() == 0


@pytest.mark.parametrize(
    "change",
    [
        {"warps": 3},
        {"columns": 256},
        {"stages": 1},
        {"width": 80},
        {"splits": 0},
        {"fragments": 2},
    ],
    ids=str,
)
def test_a_config_outside_the_space_is_refused(change):
    task = plan_for("matmul").tasks[0]
    knobs = task.default()["mma"] | {"warps": 8, "fragments": 1, "width": 256}
    assert task.estimate({"mma": knobs}) > 0
    with pytest.raises(ConfigError):
        task.estimate({"mma": knobs | change})


@needs_nvcc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "name", ["matmul", "conv3x3", *MASKED, "packed_attention", "expert_matmul"]
)
@pytest.mark.sweep
def test_the_defaults_keep_their_values_in_registers(name, arch):
    source = source_of(plan_for(name, target={"kind": "cuda", "arch": arch}))

    report = toolchain.without_spills(toolchain.with_nvcc, source, arch)[1]

    in_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report)
    assert max(map(int, in_memory)) <= toolchain.HARMLESS_SPILL
