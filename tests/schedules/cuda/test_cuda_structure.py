"""The kernels that a loop structure gets, and the configs that a task accepts."""

import json
import math
import random
import re

import numpy as np
import pytest
from cuda_emulator import Emulated, padded_array
from cuda_tools import H100, needs_emulator, plan_of, source_of
from small_workloads import SMALL, workload_case
from tvm import te, topi

from benchmarks.workloads import WORKLOADS
from schedules import ConfigError


def large(name, target=H100):
    return plan_of(*WORKLOADS[name].step(WORKLOADS[name].cuda), target)


def test_a_map_moves_sixteen_bytes_at_a_time():
    source = source_of(large("swiglu"))
    assert "*(float4*)(t0" in source and not re.search(r"t\d+_flat_ptr\[", source)


def test_a_row_stays_in_registers_from_its_first_stage_to_its_last():
    plan = large("layer_norm")
    (task,) = plan.tasks
    points = math.prod(task.default()["registers"].values())
    source = source_of(plan)
    assert source.count("*(float4*)(t0_flat") == points // 4 and "__shfl_xor_sync" in source


def test_a_long_reduction_is_shared_out_among_blocks():
    x = te.placeholder((2**26,))
    (task,) = plan_of([x], [topi.sum(x)]).tasks
    assert task.default()["blocks"]["a0"] >= 128


def test_sibling_gradients_share_a_kernel():
    assert [len(task.outputs) for task in large("l1_distance").tasks] == [1, 2]


def test_a_matrix_product_goes_through_shared_memory():
    for task in large("matmul").tasks:
        assert len(task.default()["shared"]) == 2


def test_a_strided_gradient_multiplies_no_zeros():
    plan = large("conv_stride2")
    (task,) = (task for task in plan.tasks if task.outputs == plan.program.outputs[1:2])
    features = task.features(task.default())
    threads = 2 ** (features["log_blocks"] + features["log_threads"])
    useful = 128 * 256 * 14 * 14 * 128 * 9
    assert threads * 2 ** features["log_arithmetic"] < 1.4 * useful  # all 16 taps would be 1.78


def test_a_scatter_adds_atomically():
    assert "atomicAdd" in source_of(large("embedding"))


@pytest.mark.parametrize(("rows", "is_wide"), [(2**14, False), (2**17, True)])
def test_indices_have_64_bits_only_where_a_tensor_needs_them(rows, is_wide):
    x = te.placeholder((rows, 2**16))
    source = source_of(plan_of([x], [topi.sum(x, 1)]))
    assert all(("int64_t" in load) == is_wide for load in re.findall(r"t0_flat_ptr \+.*", source))
    assert "t0_flat_ptr +" in source


@needs_emulator
def test_an_element_beyond_32_bits_is_reached():
    x = te.placeholder((2**7 + 1, 2**24), "int8")
    plan = plan_of([x], [te.compute((2**7 + 1,), lambda i: x[i, 2**24 - 1])])
    values, last = np.zeros((2**7 + 1, 2**24), "i1"), padded_array((2**7 + 1,), "i1")
    values[-1, -1] = 5

    Emulated(plan.schedule(), plan.machine)([values], [last])

    assert last.tolist() == [0] * 2**7 + [5]


@pytest.mark.parametrize("name", ["matmul", "layer_norm", "conv3x3"])
def test_limits_come_from_the_target(name):
    plan = large(name, H100 | {"max_num_threads": 64, "max_shared_memory_per_block": 4096})
    rng = random.Random(0)
    for configs in ({}, {task.key: task.sample(rng) for task in plan.tasks}):
        for kernel in source_of(plan, configs).split("__global__")[1:]:
            assert all(int(n) <= 64 for n in re.findall(r"__launch_bounds__\((\d+)", kernel))
            assert 4 * sum(map(int, re.findall(r"__shared__.*\[(\d+)\]", kernel))) <= 4096


@pytest.mark.parametrize("name", SMALL)
def test_configs_are_json_and_have_a_cost_features_and_neighbours(name):
    rng = random.Random(0)
    for task in plan_of(*workload_case(name, 0)[:2]).tasks:
        for config in (task.default(), task.sample(rng)):
            config = json.loads(json.dumps(config))
            assert 0 < task.estimate(config) < 1
            assert all(map(math.isfinite, task.features(config).values()))
            assert task.mutate(config, rng) != config


@pytest.mark.parametrize(
    "change",
    [
        {"threads": {"a0": 64, "a1": 32}},
        {"threads": {"nowhere": 2}},
        {"registers": {"a0": 0}},
        {"registers": {"a0": 64, "a1": 64}},
        {"depth": {"a2": 64}, "registers": {"a0": 8, "a1": 8, "a2": 8}},
        {"depth": {"a0": 2}},
        {"blocks": {"a0": 2}},
        {"order": ["a0"]},
        {"shared": {"7": "a0"}},
        {"shared": []},
        {"buffers": 3},
        {"resident": 64},
        {"order": None},
    ],
    ids=str,
)
def test_a_config_outside_the_space_is_refused(change):
    task = large("matmul").tasks[0]
    with pytest.raises(ConfigError):
        task.lower(task.default() | change)


@needs_emulator
def test_a_misaligned_argument_is_refused_before_any_launch():
    x = te.placeholder((64,))
    plan = plan_of([x], [x + 1])
    function, result = Emulated(plan.schedule(), plan.machine), padded_array((64,), "f4")
    with pytest.raises(ValueError, match="16-byte boundary"):
        function([padded_array((64,), "f4", skew=4)], [result])
    assert np.isnan(result).all()
