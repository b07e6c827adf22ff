"""Compiles scheduled TIR with TVM, leaving out the passes that break IEEE arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import s_tir, tirx

from adjoint.ir.tvm import private
from schedules.code.arguments import batch_checks
from schedules.machine import Machine

_ENTRY = "tirx.is_entry_func"


def llvm_compiler(module: tvm.IRModule, machine: Machine) -> Callable[[], Any]:
    """TVM's simplifier would turn (a + b) - b into a, and x != x into false.

    Our buffers are already flat and our vectors explicit, so little else is left to do.
    """
    # The code comes unrolled and vectorised. Higher levels take longer and make it no faster.
    target = tvm.target.Target({"opt-level": 1} | machine.target)
    marked = {
        name: function if "calling_conv" in function.attrs else function.with_attr(_ENTRY, True)
        for name, function in module.functions.items()
    }
    passes = [
        tirx.transform.BindTarget(target.with_host(target)),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.SplitHostDevice(),
        tirx.transform.MakePackedAPI(),
        batch_checks(),
        tirx.transform.BF16StorageLegalize(),
        s_tir.pipeline.finalize_host_passes(),
    ]
    lowered = tvm.ir.transform.Sequential(passes)(tvm.IRModule(marked))
    return functools.partial(private.function("build_llvm"), lowered, target)
