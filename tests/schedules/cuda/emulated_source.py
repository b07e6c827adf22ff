"""Rewrites generated CUDA C as C++ for the emulator."""

import re

_SIGNATURE = re.compile(
    r'extern "C" __global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\((.*)\) \{'
)
_SHARED = re.compile(r"__shared__ alignas\(\d+\) ([\w ]+) (\w+)\[(\d+)\];")
_DYNAMIC = re.compile(r"extern __shared__ __align__\(1024\) uint (\w+)\[\];")
_HELPER = re.compile(r'void (tvm_builtin_ptx_\w+)\((.*)\) \{\n *asm(?: volatile)?\("(.*?)" :')
_MATRICES = {"f16": "FLOAT16", "bf16": "BFLOAT16"}
# By the text of an instruction. `x` has the addresses of its operands.
_INSTRUCTIONS = {
    r"max\.NaN\.f32": "__d = __a > __b || __a != __a ? __a : __b",
    r"min\.NaN\.f32": "__d = __a < __b || __a != __a ? __a : __b",
    r"ex2\.approx\.ftz\.f32": "__d = exp2f(__value)",
    r"tanh\.approx\.f32": "__d = tanhf(__value)",
    r"rcp\.approx\.ftz\.f32": "__d = 1 / __value",
    r"cvt\.rn\.(\w+)x2\.f32": "__d = ptx_pack({0}, __a, __b)",
    r"cp\.async\.c[ag]\..*, (\d+), %2": "ptx_copy(__dst_mem, __src_mem, {0}, __src_size)",
    r"cp\.async\.commit_group": "ptx_commit()",
    r"cp\.async\.wait_group (\d+)": "ptx_wait({0})",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.shared": "ptx_ldmatrix(x, false)",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.trans\.shared": "ptx_ldmatrix(x, true)",
    r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.f32\.(\w+)": "ptx_mma(x, {0}, {1})",
}


def _emulated(name, parameters, instruction):
    matches = ((re.match(pattern, instruction), code) for pattern, code in _INSTRUCTIONS.items())
    match, code = next(pair for pair in matches if pair[0])
    addresses = ", ".join(f"&{operand}" for operand in re.findall(r"__\w+", parameters))
    body = code.format(*(_MATRICES.get(group, group) for group in match.groups()))
    head = f"__attribute__((no_sanitize_thread)) void {name}({parameters})"
    return f"static {head} {{ void* x[] = {{{addresses or 0}}}; {body}; }}"


def translate(source, argument="({kind})values[{n}]"):
    """(C++, {kernel: its number of parameters}). `enter_NAME` reads its arguments as `argument`."""
    helpers = [_emulated(*helper) for helper in _HELPER.findall(source)]
    source = _DYNAMIC.sub(r"uint* \1 = (uint*)emulator_dynamic_shared();", source)
    source = source[source.index('extern "C" __global__') :]
    # The wide alignment leaves a gap after each array, so that an overrun lands in no other.
    declared = (
        r"alignas(4096) static \1 \2[\3]; emulator_declare_shared(\2, sizeof \2, sizeof *\2);"
    )
    lines = ['#include "emulated_cuda.h"', *helpers, _SHARED.sub(declared, source)]
    signatures = _SIGNATURE.findall(source)
    for name, parameters in signatures:
        types = [p.replace("__restrict__", "").rpartition(" ")[0] for p in parameters.split(", ")]
        values = ", ".join(argument.format(kind=kind, n=n) for n, kind in enumerate(types) if kind)
        lines.append('extern "C" __attribute__((no_sanitize_thread))')
        lines.append(f"void enter_{name}(int64_t* values) {{ {name}({values}); }}")
    return "\n".join(lines), {name: len(re.findall(r"[^,]+", own)) for name, own in signatures}
