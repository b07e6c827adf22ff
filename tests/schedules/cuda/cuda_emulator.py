"""Runs the generated host code and CUDA source on the CPU.

g++ compiles the kernels against emulated_cuda.h. emulator_runtime.cpp runs their threads, with
real barriers and shuffles. It stops at a race, a divergent barrier, an access that is out of bounds
or misaligned, and a read of memory that nothing wrote.
"""

import ctypes
import functools
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from emulated_source import translate
from tvm import ir, tirx
from tvm.tirx.compilation_pipeline import register_tir_pipeline

from schedules.cuda.emit.compiler import PIPELINE

_HERE = Path(__file__).parent
_INPUT, _GLOBAL = range(2)
_REPLACED = {
    "tirx.TVMBackendAllocWorkspace": "emulator_allocate",
    "tirx.TVMBackendFreeWorkspace": "emulator_free",
}


class EmulationError(AssertionError):
    pass


def _library(source, *options, mode=ctypes.DEFAULT_MODE):
    # A path is never used twice, since the loader would return the first library again.
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/library.so"
        command = ["g++", "-shared", "-fPIC", "-w", "-o", path, "-x", "c++", "-", *options]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[:3000]
        return ctypes.CDLL(path, mode)


@functools.cache
def _runtime():
    source = (_HERE / "emulator_runtime.cpp").read_text()
    runtime = _library(source, "-O2", "-U_FORTIFY_SOURCE", f"-I{_HERE}", mode=ctypes.RTLD_GLOBAL)
    pointer, number = ctypes.c_void_p, ctypes.c_long
    runtime.emulator_launch.argtypes = pointer, pointer, number, ctypes.c_int, number
    runtime.emulator_launch.restype = ctypes.c_char_p
    runtime.emulator_declare.argtypes = pointer, number, number, ctypes.c_int
    runtime.emulator_forget.argtypes = (pointer,)
    return runtime


def compile_kernels(source):
    """{name: a function of the kernel's arguments, its blocks, threads and any shared bytes}."""
    runtime = _runtime()
    text, counts = translate(source)
    hooks = "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"
    library = _library(text, f"-I{_HERE}", *hooks, "-nostdlib", "-lgcc", "-lm")

    def launch(name, *arguments):
        values = [getattr(a, "value", a) or 0 for a in arguments]
        (blocks, threads, *shared), values = values[counts[name] :], values[: counts[name]]
        values = (ctypes.c_int64 * len(values))(*values)
        entry = library[f"enter_{name}"]
        if error := runtime.emulator_launch(entry, values, blocks, threads, sum(shared)):
            raise EmulationError(f"{name}: {error.decode()}")

    return {name: functools.partial(launch, name) for name in counts}


def _without_device(module, _):
    """The host code, with its calls to the CUDA runtime sent to the emulator."""

    def redirect(call):
        name = call.op.name
        if name in _REPLACED:
            return ir.Call(
                ir.Op.get("tirx.call_extern"),
                [ir.StringImm(_REPLACED[name]), *call.args],
                ret_ty=call.ty,
            )
        sets_device = "call_packed" in name and call.args[0].value == "__tvm_set_device"
        return tirx.IntImm("int32", 0) if sets_device else call

    main = module["main"]
    module["main"] = main.with_body(tvm_ffi.structural_map(main.body, (ir.Call, redirect)))
    return module


def _pipeline():
    passes, host, device = tirx.get_tir_pipeline(PIPELINE)
    redirect = ir.transform.module_pass(_without_device, opt_level=0)
    return passes, lambda: ir.transform.Sequential([host(), redirect]), device


register_tir_pipeline("emulated-cuda", _pipeline)


def padded_array(shape, dtype, skew=0):
    """An array on a 16-byte boundary, plus `skew`, with nothing else near it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.full(size + 8192, 0xFF, np.uint8)
    start = 4096 - memory.ctypes.data % 16 + skew
    return np.ndarray(shape, dtype, memory, start)


def _as_if_on_gpu(array):
    """The same memory. A DLTensor has its device, dtype and strides at bytes 8, 20 and 32."""
    capsule = array.view(f"u{array.itemsize}").__dlpack__()
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = int(tvm_ffi.DLDeviceType.kDLCUDA)
    ctypes.c_uint8.from_address(address + 20).value = int(tvm.DataType(array.dtype.name).type_code)
    ctypes.c_void_p.from_address(address + 32).value = None
    return tvm_ffi.from_dlpack(capsule)


def run_checked(function, inputs, outputs):
    """Calls `function`, whose kernels may only read `inputs` and must fill all of `outputs`."""
    runtime = _runtime()
    for kind, arrays in ((_INPUT, inputs), (_GLOBAL, outputs)):
        for array in arrays:
            runtime.emulator_declare(array.ctypes.data, array.nbytes, array.itemsize, kind)
    try:
        function()
    finally:
        unwritten = [runtime.emulator_forget(array.ctypes.data) for array in (*inputs, *outputs)]
    if any(unwritten):
        raise EmulationError(f"elements of the outputs are never written: {unwritten}")


class Emulated:
    """A scheduled function, called with lists of arrays from `padded_array`."""

    def __init__(self, schedule, machine):
        _runtime()
        self._module = tirx.build(schedule.mod, machine.tvm_target, "emulated-cuda")
        self.source = self._module.imports[0].inspect_source()
        self._kernels = compile_kernels(self.source)
        self._module.clear_imports()

    def __call__(self, inputs, outputs):
        # With no device module, the host code looks for its kernels among the global functions.
        for name, kernel in self._kernels.items():
            tvm.register_global_func(name, kernel, override=True)
        arguments = list(map(_as_if_on_gpu, (*inputs, *outputs)))
        run_checked(lambda: self._module["main"](*arguments), inputs, outputs)
