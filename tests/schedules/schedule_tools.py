"""Runs programs under default or random schedules, on buffers that fault when overrun."""

import ctypes
import math
import mmap
import random

import numpy as np
import tvm
import tvm_ffi

import schedules
from adjoint.ir.evaluate import evaluate
from adjoint.ir.expr import numpy_dtype
from adjoint.ir.interpreter import Interpreter
from schedules.fusion.pipeline import knobs_of

_libc = ctypes.CDLL(None)


def fenced(shape, dtype, at_end):
    """An array that touches an unreadable page at its end, or at its start."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, inner + mmap.PAGESIZE):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + fence), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def sizes_of(program, arrays):
    pairs = zip(program.inputs, arrays, strict=True)
    return {e: n for t, a in pairs for e, n in zip(t.shape, a.shape, strict=True) if e.op == "var"}


def shape_of(tensor, sizes):
    return tuple(int(n) for n in evaluate(tensor.shape, sizes))


def compiled(program, seed=None, target="llvm"):
    """The program's function; a seed draws the fusion knobs and every config at random."""
    machine = schedules.Machine.of(target)
    if seed is None:
        return schedules.build(schedules.Plan(program, machine).schedule(), machine)["main"]
    rng = random.Random(seed)
    fusion = {
        knob: rng.choice(choices[:1] + choices) for knob, choices in knobs_of(program).items()
    }
    plan = schedules.Plan(program, machine, fusion)
    configs = {task.key: task.sample(rng) for task in plan.tasks}
    print(fusion, *configs.values(), sep="\n")
    return schedules.build(plan.schedule(configs), machine)["main"]


def _argument(array):
    if array.size == 0:  # TVM rejects the strides that NumPy gives these
        return tvm.runtime.empty(array.shape, str(array.dtype))
    if array.dtype.name == "bfloat16":  # NumPy cannot export it by DLPack
        bits, shape = tvm_ffi.from_dlpack(array.view("uint16")), tvm_ffi.Shape(array.shape)
        retype = tvm.get_global_func("runtime.TVMTensorCreateView")
        return retype(bits, shape, tvm_ffi.dtype("bfloat16"), 0)
    return array


def call(function, program, arrays, at_end=True):
    sizes = sizes_of(program, arrays)
    given = [fenced(array.shape, array.dtype, at_end) for array in arrays]
    results = [fenced(shape_of(t, sizes), numpy_dtype(t.dtype), at_end) for t in program.outputs]
    for copy, array in zip(given, arrays, strict=True):
        copy[...] = array
    for result in results:
        result[...] = 77
    function(*map(_argument, given + results))
    return [result.copy() for result in results]


def run(inputs, outputs, arrays, seed=None, target="llvm"):
    program = schedules.Program.from_te(inputs, outputs)
    return call(compiled(program, seed, target), program, arrays, at_end=seed is None or seed % 2)


def interpreted(inputs, outputs, arrays):
    """The same values from NumPy, stage by stage, with no fusion and no generated code."""
    program = schedules.Program.from_te(inputs, outputs)
    sizes, known = sizes_of(program, arrays), dict(zip(program.inputs, arrays, strict=True))
    for stage in program.stages:
        interpreter = Interpreter([stage], known, sizes)
        for tensor in stage.outputs:
            shape = shape_of(tensor, sizes)
            elements = interpreter.sample(tensor, np.arange(math.prod(shape)), budget=2**40)
            known[tensor] = elements.reshape(shape)
    return [known[tensor] for tensor in program.outputs]


def assert_same(actual, expected, tolerance, least_scale=1e-3):
    """Equal up to `tolerance` of each array's largest finite value; NaN and inf exactly."""
    for ours, theirs in zip(actual, expected, strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=least_scale)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def plan_of(inputs, outputs, target="llvm", **fusion):
    program = schedules.Program.from_te(inputs, outputs)
    return schedules.Plan(program, schedules.Machine.of(target), fusion)
