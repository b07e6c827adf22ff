"""Rewrites generated CUDA C as C++ for the emulator."""

import re

_SIGNATURE = re.compile(
    r'extern "C" __global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\((.*)\) \{'
)
_SHARED = re.compile(r"__shared__ alignas\(\d+\) ([\w ]+) (\w+)\[(\d+)\];")


def translate(source, argument="({kind})values[{n}]"):
    """(C++, the kernels' names). `enter_NAME(values)` reads each argument as `argument` says."""
    source = source[source.index('extern "C" __global__') :]
    # The wide alignment leaves a gap after each array, so that an overrun lands in no other.
    declared = (
        r"alignas(4096) static \1 \2[\3]; emulator_declare_shared(\2, sizeof \2, sizeof *\2);"
    )
    lines = ['#include "emulated_cuda.h"', _SHARED.sub(declared, source)]
    signatures = _SIGNATURE.findall(source)
    for name, parameters in signatures:
        types = [p.replace("__restrict__", "").rpartition(" ")[0] for p in parameters.split(", ")]
        values = ", ".join(argument.format(kind=kind, n=n) for n, kind in enumerate(types) if kind)
        lines.append('extern "C" __attribute__((no_sanitize_thread))')
        lines.append(f"void enter_{name}(int64_t* values) {{ {name}({values}); }}")
    return "\n".join(lines), [name for name, _ in signatures]
