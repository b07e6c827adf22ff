"""Compiles our CUDA source with IEEE arithmetic. TVM would always add --use_fast_math to NVRTC.

That option flushes subnormals, and approximates division, exp, log, sin and pow.
"""

import functools
import importlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm

from adjoint.ir.tvm import private
from schedules.gpus import architectures, load_runtime

MARKER = "te_adjoint_block"
"""A variable in each of our kernels, by which their source is told from other TVM code."""

SHARED_NAME = "shared_{}_bytes"
"""Of a kernel's dynamic array, whose size the source does not give otherwise."""

HARMLESS_SPILL = 32
"""Bytes. A few addresses kept in memory cost less than a resident block does."""

Compiler = Callable[[str, str], tuple[bytes, str]]

# TVM's source starts by including libcu++, which takes NVRTC longer than most kernels do.
_STANDARD_HEADERS = re.compile(r"\A\s*#ifdef __CUDACC_RTC__\n.*?\n#else\n.*?\n#endif\n", re.DOTALL)
_SPILLS = re.compile(r"Function properties for (\w+)\n.* (\d+) bytes spill stores")
_INTEGER_TYPES = "".join(
    f"typedef signed {name} int{bits}_t; typedef unsigned {name} uint{bits}_t;\n"
    for name, bits in [("char", 8), ("short", 16), ("int", 32), ("long long", 64)]
)


def shared_bytes(source: str) -> int:
    sizes = re.findall("extern __shared__ .* " + SHARED_NAME.format(r"(\d+)"), source)
    return max(map(int, sizes), default=0)


@functools.cache
def install() -> None:
    """Call before building or loading a kernel. Other source still goes to TVM's own compiler."""
    load_runtime()
    theirs = private.function("compile_cuda")

    def compile_any(source: str) -> Any:
        if MARKER not in source:
            return theirs(source)
        target = tvm.target.Target.current(allow_none=True)
        arch = str(target.attrs["arch"]) if target else architectures()[0]
        uses_nvcc = os.environ.get("TVM_CUDA_COMPILE_MODE", "").lower() == "nvcc"
        return bytearray(without_spills(with_nvcc if uses_nvcc else with_nvrtc, source, arch)[0])

    tvm.register_global_func(private.FUNCTIONS["compile_cuda"], compile_any, override=True)


def without_spills(compiler: Compiler, source: str, arch: str) -> tuple[bytes, str]:
    """Raises each kernel's cap on registers, if it has one, until next to nothing spills."""
    source = str(source)
    while True:
        cubin, report = compiler(source, arch)
        relaxed = source
        spilling = {name for name, size in _SPILLS.findall(report) if int(size) > HARMLESS_SPILL}
        for name in spilling:
            bounds = rf"(?<=, )(\d+)(?=\) {name}\()"
            relaxed = re.sub(bounds, lambda blocks: str(max(3 * int(blocks[1]) // 4, 1)), relaxed)
        if relaxed == source:
            return cubin, report
        source = relaxed


def with_nvcc(source: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report on registers, spills and shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        code, cubin = Path(folder, "kernels.cu"), Path(folder, "kernels.cubin")
        code.write_text(source)
        command = ["nvcc", "--cubin", f"-arch={arch}", "-Xptxas=-v", "-o", str(cubin), str(code)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"nvcc failed:\n{done.stdout}{done.stderr}")
        return cubin.read_bytes(), done.stdout + done.stderr


def with_nvrtc(source: str, arch: str) -> tuple[bytes, str]:
    """As `with_nvcc`, but in this process and with only the packages of the cuda extra."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        find_headers = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory
    except ImportError:
        raise RuntimeError(
            "CUDA kernels need NVRTC: install the `cuda` extra of te-adjoint, "
            "or set TVM_CUDA_COMPILE_MODE=nvcc to use nvcc"
        ) from None
    folders = filter(None, map(find_headers, ("cudart", "cccl")))
    options = [f"--gpu-architecture={arch}", "--ptxas-options=-v", *(f"-I{f}" for f in folders)]
    source = _STANDARD_HEADERS.sub(_INTEGER_TYPES, source)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, None, None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed:\n{log}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    content = bytearray(get_size(program)[1])
    get(program, content)
    return bytes(content)
