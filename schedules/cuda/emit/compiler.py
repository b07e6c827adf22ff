"""Turns scheduled TIR into host code and CUDA source, without the passes that break IEEE rules."""

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.pipeline import finalize_host_passes
from tvm.tirx.compilation_pipeline import register_tir_pipeline

from schedules.code.arguments import batch_checks
from schedules.cuda.emit import toolchain
from schedules.cuda.emit.twins import with_twins
from schedules.machine import Machine

PIPELINE = "te-adjoint-cuda"


def build_cuda(module: tvm.IRModule, machine: Machine) -> Any:
    toolchain.install()
    target = machine.tvm_target
    with target:
        return tirx.build(module, target, PIPELINE)


def _pipeline() -> tuple[Any, Any, Any]:
    """Barriers, shuffles and vectors are already explicit, so little is left to do."""
    passes = [
        s_tir.transform.LowerOpaqueBlock(),
        # Without this, a loop that lacks its threads would silently read GPU memory on the host.
        tirx.transform.VerifyMemory(),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.SplitHostDevice(),
        tvm.ir.transform.module_pass(lambda module, _: with_twins(module), opt_level=0),
        tirx.transform.MakePackedAPI(),
        batch_checks(),
    ]
    return tvm.ir.transform.Sequential(passes), _host_passes, tirx.transform.LowerIntrin


def _host_passes() -> Any:
    # LLVM has no pointer to TVM's bfloat16. The kernels see only its bits.
    return tvm.ir.transform.Sequential(
        [tirx.transform.BF16StorageLegalize(), finalize_host_passes()]
    )


register_tir_pipeline(PIPELINE, _pipeline)
