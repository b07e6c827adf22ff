"""The real compiler accepts the kernels, and they keep to the limits of the target."""

import re

import pytest
import tvm
from cuda_tools import H100, needs_nvcc, plan_of, random_schedule, source_of
from test_cuda_edge_cases import (
    DTYPES,
    SCATTERS,
    dtype_case,
    extern_case,
    intrinsics_case,
    segments_case,
    symbolic_case,
)
from tvm import te, topi

from benchmarks.workloads import WORKLOADS
from schedules.cuda.emit import toolchain

KERNEL = 'extern "C" __global__'
HELPER = re.compile(r"^__forceinline__ __device__ .* tvm_builtin_.*\n(?:.*\n)*?}\n", re.MULTILINE)


def compile_together(sources, arch):
    """The assembler's report on each kernel, from one run of nvcc."""
    headers, bodies = zip(*(source.split(KERNEL, 1) for source in sources), strict=True)
    renamed = (KERNEL + body.replace("main_kernel", f"k{n}") for n, body in enumerate(bodies))
    # Of the rest of the headers, the longest has all that the others do, except perhaps one line.
    helpers = {helper: None for header in headers for helper in HELPER.findall(header)}
    longest = max((HELPER.sub("", header) for header in headers), key=len)
    source = "\n".join(["#include <math_constants.h>", longest, *helpers, *renamed])
    report = toolchain.without_spills(toolchain.with_nvcc, source, arch)[1]
    reports = report.split("Compiling entry function")[1:]
    assert 2 * len(reports) == source.count(KERNEL)
    assert all(int(n) <= 1024 for n in re.findall(r"__launch_bounds__\((\d+)", source))
    assert all(int(n) <= 48 * 2**10 for n in re.findall(r"(\d+) bytes smem", "".join(reports)))
    return reports


@needs_nvcc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.sweep
def test_a_workload_compiles_and_its_default_keeps_its_values_in_registers(name, arch):
    program, target = WORKLOADS[name].step(WORKLOADS[name].cuda), {"kind": "cuda", "arch": arch}
    default = source_of(plan_of(*program, target))
    drawn = source_of(*random_schedule(*program, arch, target))

    reports = compile_together([default, drawn], arch)

    for report in (report for report in reports if "'k0" in report):
        in_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report)
        assert max(map(int, in_memory)) <= toolchain.HARMLESS_SPILL


@needs_nvcc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_kind_of_instruction_compiles(arch):
    target = {"kind": "cuda", "arch": arch}
    cases = [
        *map(dtype_case, DTYPES),
        *map(intrinsics_case, ("float32", "float64")),
        *(segments_case(*scatter) for scatter in SCATTERS),
        extern_case(),
        symbolic_case(),
    ]
    sources = [source_of(plan_of(*case[:2], target)) for case in cases]
    compile_together(sources, arch)


@needs_nvcc
def test_only_our_source_is_compiled_without_fast_math(monkeypatch):
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")
    x = te.placeholder((64,))
    source = source_of(plan_of([x], [topi.sin(x)]))
    callback = tvm.get_global_func("tvm_callback_cuda_compile")

    with tvm.target.Target(H100):
        ours, theirs = callback(source), callback(source.replace(toolchain.MARKER, "block"))

    # An exact sine reduces large arguments with a table.
    assert b"__cudart_i2opi_f" in bytes(ours)
    assert b"__cudart_i2opi_f" not in bytes(theirs)
