"""What is fused, stored and generated, checked by counting rather than by timing."""

import json
import random
import re
import subprocess
import sys

import pytest
from schedule_tools import plan_of
from tvm import te, topi

import schedules
import tuner
from adjoint.ir.expr import walk
from benchmarks.workloads import WORKLOADS
from schedules import machine
from schedules.code.statements import Assign, nested_in
from schedules.work import Sizes

CUSTOM = [name for name, workload in WORKLOADS.items() if workload.group == "custom"]
TWO_CORES = {"kind": "llvm", "num-cores": 2}


def step_plan(name, target=TWO_CORES, **fusion):
    return plan_of(*WORKLOADS[name].step(), target, **fusion)


def assembly(plan):
    return schedules.build(plan.schedule(), plan.machine).inspect_source("asm")


@pytest.mark.parametrize("name", CUSTOM)
def test_scratch_stays_within_twice_the_arguments(name):
    plan = step_plan(name)
    arguments = sum(map(Sizes().bytes, plan.program.inputs + plan.program.outputs))
    assert plan.scratch_bytes() <= 2 * arguments


def test_scratch_is_reused_between_stages():
    y = x = te.placeholder((512, 512))
    for _ in range(8):
        y = topi.matmul(y, x)
    assert plan_of([x], [y], TWO_CORES).scratch_bytes() < 4 * 4 * 512 * 512


@pytest.mark.parametrize("name", ["gauss_matvec", "layer_norm", "swiglu", "attention"])
def test_the_whole_step_is_one_kernel(name):
    assert len(step_plan(name).tasks) == 1


def test_sibling_gradients_share_a_nest_unless_the_knob_says_otherwise():
    assert [len(task.outputs) for task in step_plan("l1_distance").tasks] == [1, 2]
    apart = step_plan("l1_distance", siblings="apart", groups=False)
    assert [len(task.outputs) for task in apart.tasks] == [1, 1, 1]


def test_an_exp_that_the_gradient_needs_again_is_computed_once():
    def exponentials(**fusion):
        (task,) = step_plan("cross_entropy", **fusion).tasks
        return sum(e.op == "exp" for nest in task.group.nests for e in walk(nest.values))

    assert (exponentials(), exponentials(recompute=100)) == (1, 2)


def test_only_knobs_that_matter_are_offered():
    assert step_plan("matmul").fusion_knobs == {}
    assert "recompute" in step_plan("attention").fusion_knobs


def test_the_gradient_of_a_gather_is_a_scatter():
    assert any(task.summary.startswith("scatter") for task in step_plan("embedding").tasks)


def nests_of_step(inputs, output):
    plan = plan_of(*tuner.training_step(inputs, output), TWO_CORES)
    return [nest for task in plan.tasks for nest in task.group.nests]


def test_a_transposed_convolution_multiplies_no_inserted_zeros():
    x, w = te.placeholder((2, 8, 12, 12)), te.placeholder((8, 6, 4, 4))
    y = topi.nn.conv2d_transpose_nchw(x, w, (2, 2), (1, 1), "float32", (0, 0))
    largest = max(Sizes().points(nest.axes) for nest in nests_of_step([x, w], y))
    assert largest == 2 * 8 * 12 * 12 * 6 * 4 * 4


def test_the_corners_of_an_interpolation_are_one_scatter():
    image, grid = te.placeholder((2, 16, 20, 20)), te.placeholder((2, 2, 9, 9))
    nests = nests_of_step([image, grid], topi.image.grid_sample(image, grid))
    assert sum(write.cover is not None for nest in nests for write in nest.writes) == 1


def test_a_gradient_reuses_an_inner_sum_of_the_forward_pass():
    inputs = [te.placeholder(shape) for shape in [(300, 37), (300, 43), (29, 37, 43)]]
    nests = nests_of_step(inputs, topi.einsum("ni,nj,oij->no", *inputs))
    assert sum(len(nest.axes) == 4 for nest in nests) == 3


def test_equal_kernels_have_equal_keys():
    a, b, c = (te.placeholder((64, 64), name=name) for name in "abc")
    first, second = plan_of([a, b, c], [topi.matmul(a, b), topi.matmul(c, a)], groups=False).tasks
    assert first.key == second.key


def test_keys_and_defaults_are_the_same_in_another_process():
    script = (
        "import json, schedules; from benchmarks.workloads import WORKLOADS;"
        "program = schedules.Program.from_te(*WORKLOADS['max_pool'].step());"
        f"plan = schedules.Plan(program, schedules.Machine.of({TWO_CORES}));"
        "print(json.dumps([program.key, [[t.key, t.default()] for t in plan.tasks]]))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    plan = step_plan("max_pool")
    assert json.loads(printed) == [plan.program.key, [[t.key, t.default()] for t in plan.tasks]]


def test_tensor_names_do_not_reach_generated_code():
    x = te.placeholder((8,), name='"); system("boom')
    plan = plan_of([x], [te.compute((8,), lambda boom: x[boom] + 1, name="boom\n")])
    assert "boom" not in plan.schedule().mod.script()


@pytest.mark.parametrize(
    ("target", "fma"),
    [
        ({"mcpu": "haswell", "mtriple": "x86_64-linux-gnu"}, r"vfmadd\d+ps.*ymm"),
        ({"mcpu": "sapphirerapids", "mtriple": "x86_64-linux-gnu"}, r"vfmadd\d+ps.*zmm2\d"),
        ({"mcpu": "neoverse-n1", "mtriple": "aarch64-linux-gnu"}, r"fmla\s+v2\d\.4s"),
    ],
)
def test_vector_width_and_registers_come_from_the_target(target, fma):
    assert re.search(fma, assembly(step_plan("matmul", TWO_CORES | target)))


def test_instructions_that_a_hypervisor_hides_are_not_used(monkeypatch):
    monkeypatch.setattr(machine.codegen, "llvm_get_system_cpu", lambda: "skylake-avx512")
    monkeypatch.setattr(machine, "absent_features", lambda: frozenset({"avx512f", "clwb"}))
    plan = step_plan("swiglu", {"kind": "llvm", "mcpu": "native", "mtriple": "x86_64-linux-gnu"})
    assert plan.machine.target["mattr"] == ["-avx512f"]
    assert plan.machine.vector_bytes == 32
    assert "zmm" not in assembly(plan)


def test_masks_and_intrinsics_compile_for_aarch64():
    x = te.placeholder((7, 37))
    y = topi.nn.softmax(topi.sin(topi.nn.pad(x, (1, 1))))
    assert "fmla" in assembly(plan_of([x], [y], {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}))


def test_offsets_beyond_two_to_the_31_are_64_bit():
    x = te.placeholder((65536, 65536))
    plan = plan_of([x], [topi.sum(x, 1)])
    assert "T.int64(65536)" in plan.schedule().mod.script()
    assert assembly(plan)


def test_rivals_try_other_vector_axes():
    task = step_plan("l1_distance").tasks[0]
    assert len({config["nests"][0]["vector"] for config in [task.default(), *task.rivals()]}) > 1


def test_configs_are_plain_json_and_mutations_stay_valid():
    (task,), rng = step_plan("layer_norm").tasks, random.Random(0)
    config = task.default()
    for _ in range(100):
        changed = json.loads(json.dumps(task.mutate(config, rng)))
        assert changed != config
        assert task.estimate(changed) > 0
        config = changed


@pytest.mark.parametrize(
    "change",
    [
        {"nests": []},
        {"parallel": [["nowhere", 4]]},
        {"parallel": [["g0", 0]]},
        {"serial": 3},
        {"nests": [{"vector": "g0", "order": ["g0"], "tile": {"g0": 10**6}, "pack": {}}]},
        {"nests": [{"vector": "g0", "order": ["g0"], "tile": {}, "pack": {"9": "panel"}}]},
    ],
)
def test_a_config_from_outside_the_space_is_refused(change):
    plan = step_plan("swiglu")
    with pytest.raises(schedules.ConfigError):
        plan.schedule({plan.tasks[0].key: plan.tasks[0].default() | change})


def test_mistakes_are_named():
    x, w = te.placeholder((4,), name="x"), te.placeholder((4,), name="weights")
    with pytest.raises(ValueError, match="'weights', which is missing from inputs"):
        schedules.Program.from_te([x], [x + w])
    with pytest.raises(ValueError, match="'x' is listed twice"):
        schedules.Program.from_te([x, x], [x + 1])
    with pytest.raises(
        ValueError, match="'y' reads 'x' at 1 to 4 along dimension 0, whose size is 4"
    ):
        schedules.Program.from_te([x], [te.compute((4,), lambda i: x[i + 1], name="y")])
    with pytest.raises(TypeError, match=r"outputs\[0\] is a str"):
        schedules.Program.from_te([x], ["y"])
    with pytest.raises(ValueError, match="no CPU named 'pentium9'"):
        schedules.Machine.of({"kind": "llvm", "mcpu": "pentium9"})
    with pytest.raises(ValueError, match="not a target"):
        schedules.Machine.of("llvm -mcpu=haswell")


@pytest.mark.parametrize("shape", [(448, 51, 24), (30, 8, 120), (7, 6, 10, 36)])
def test_joined_axes_stay_contiguous_in_any_block(shape):
    x, rng = te.placeholder(shape), random.Random(0)
    (task,) = plan_of([x], [topi.sigmoid(x)]).tasks

    def positions(statement):
        own = [cell.args[0] for cell, _ in statement.pairs] if isinstance(statement, Assign) else []
        return own + [position for inner in nested_in(statement) for position in positions(inner)]

    for config in (task.sample(rng) for _ in range(40)):
        assert not {"floordiv", "floormod"} & {e.op for e in walk(positions(task.lower(config)))}
