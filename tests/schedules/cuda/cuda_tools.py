"""Runs programs under default or random CUDA schedules, in the emulator or on a GPU."""

import random
import shutil

import numpy as np
import pytest
import tvm
from cuda_emulator import Emulated, padded_array
from random_programs import random_program
from schedule_tools import shape_of, sizes_of
from tvm import te

import adjoint
import schedules
from adjoint.ir.expr import numpy_dtype
from schedules.cuda.tensor.planning.passes import KNOBS
from schedules.fusion.pipeline import knobs_of
from schedules.gpus import architectures

H100 = {"kind": "cuda", "arch": "sm_90"}

needs_emulator = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is missing")
needs_gpu = pytest.mark.skipif(not architectures(), reason="there is no GPU")


def random_case(seed):
    """(inputs, outputs, arrays) for a random program and its gradients."""
    return step_case(
        random_program(random.Random(seed), "float64", longest_axis=(6, 11, 19)[seed % 3]), seed
    )


def step_case(program, seed):
    head = te.placeholder(program.output.shape, program.output.dtype, "head")
    outputs = [program.output, *adjoint.differentiate(program.output, program.float_inputs, head)]
    values = np.random.default_rng(seed).standard_normal(tuple(map(int, head.shape)))
    return [*program.inputs, head], outputs, [*program.arrays, values.astype(str(head.dtype))]


def plan_of(inputs, outputs, target=H100, **fusion):
    program = schedules.Program.from_te(inputs, outputs)
    return schedules.Plan(program, schedules.Machine.of(target), fusion)


def random_schedule(inputs, outputs, seed, target=H100):
    """(plan, configs). A seed draws the fusion knobs and every config; None takes the defaults."""
    if seed is None:
        return plan_of(inputs, outputs, target), {}
    rng = random.Random(seed)
    knobs = knobs_of(schedules.Program.from_te(inputs, outputs)) | KNOBS
    fusion = {knob: rng.choice(choices) for knob, choices in knobs.items() if rng.random() < 0.3}
    plan = plan_of(inputs, outputs, target, **fusion)
    configs = {task.key: task.sample(rng) for task in plan.tasks}
    for task in plan.tasks:
        for _ in range(rng.randrange(12)):
            configs[task.key] = task.mutate(configs[task.key], rng)
    print(fusion, *configs.values(), sep="\n")
    return plan, configs


def source_of(plan, configs=None):
    return schedules.build(plan.schedule(configs), plan.machine).imports[0].inspect_source()


def emulator_for(plan, configs=None):
    """A function from the plan's input arrays to its outputs."""
    function = Emulated(plan.schedule(configs), plan.machine)

    def call(arrays):
        given = [padded_array(array.shape, array.dtype) for array in arrays]
        for copy, array in zip(given, arrays, strict=True):
            copy[...] = array
        results = [padded_array(*spec) for spec in _result_specs(plan.program, arrays)]
        function(given, results)
        return results

    return call


def _result_specs(program, arrays):
    sizes = sizes_of(program, arrays)
    return [(shape_of(t, sizes), numpy_dtype(t.dtype)) for t in program.outputs]


def emulate(inputs, outputs, arrays, seed=None, target=H100):
    return emulator_for(*random_schedule(inputs, outputs, seed, target))(arrays)


def on_gpu(plan, configs=None):
    """As `emulator_for`."""
    function = schedules.build(plan.schedule(configs), plan.machine)["main"]

    def call(arrays):
        stale = [np.full(shape, 77, dtype) for shape, dtype in _result_specs(plan.program, arrays)]
        tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in (*arrays, *stale)]
        function(*tensors)
        return [tensor.numpy() for tensor in tensors[len(arrays) :]]

    return call


def run_on_gpu(inputs, outputs, arrays, seed=None):
    return on_gpu(*random_schedule(inputs, outputs, seed, "cuda"))(arrays)
