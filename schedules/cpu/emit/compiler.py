"""Compiles scheduled TIR with TVM, leaving out the passes that break IEEE arithmetic."""

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.pipeline import finalize_host_passes
from tvm.tirx.compilation_pipeline import register_tir_pipeline

from schedules.code.arguments import batch_checks
from schedules.machine import Machine

_PIPELINE = "te-adjoint"


def build_llvm(module: tvm.IRModule, machine: Machine) -> Any:
    # The code comes unrolled and vectorised. Higher levels take longer and make it no faster.
    target = tvm.target.Target({"opt-level": 1} | machine.target)
    return tirx.build(module, target, _PIPELINE)


def _pipeline() -> tuple[Any, Any, Any]:
    """TVM's simplifier would turn (a + b) - b into a, and x != x into false.

    Our buffers are already flat and our vectors explicit, so little else is left to do.
    """
    passes = [
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.SplitHostDevice(),
        tirx.transform.MakePackedAPI(),
        batch_checks(),
        tirx.transform.BF16StorageLegalize(),
    ]
    return tvm.ir.transform.Sequential(passes), finalize_host_passes, tirx.transform.LowerIntrin


register_tir_pipeline(_PIPELINE, _pipeline)
