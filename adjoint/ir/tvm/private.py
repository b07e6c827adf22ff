"""Every name of TVM's that we use and that its documentation does not promise."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te

FUNCTIONS = {
    "view": "runtime.TVMTensorCreateView",
    "load_ll": "ffi.Module.load_from_file.ll",
    "load_so": "ffi.Module.load_from_file.so",
    "load_cuda": "ffi.Module.load_from_bytes.cuda",
    "keep_loaded": "ffi.ModuleGlobalsAdd",
    "packed_imports": "runtime.ModulePackImportsToTensor",
    "build_llvm": "target.build.llvm",
    "host_features": "tvm.codegen.llvm.GetHostCPUFeatures",
    "compile_cuda": "tvm_callback_cuda_compile",
}
RELAX_GRADIENT_PREFIX = "tvm.relax.te_grad._register."


def function(name: str) -> Any:
    return tvm.get_global_func(FUNCTIONS[name])


def view(tensor: Any, shape: Sequence[int], dtype: str) -> Any:
    return function("view")(tensor, tvm_ffi.Shape(tuple(shape)), tvm_ffi.dtype(dtype), 0)


def address_of(node: Any) -> int:
    return int(node.__chandle__())


def compute_op(name: str, tag: str, axes: Sequence[Any], body: Sequence[Any]) -> list[te.Tensor]:
    return outputs_of(te._ffi_api.ComputeOp(name, tag, {}, axes, body))


def wrap_compute_op(wrapper: Callable[[Any], Any]) -> None:
    te._ffi_api.ComputeOp = wrapper(te._ffi_api.ComputeOp)


def extern_like(op: Any, name: str, inputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """The outputs of an extern operator's body on other inputs."""
    buffers = op.input_placeholders, op.output_placeholders
    return outputs_of(te._ffi_api.ExternOp(name, "", None, inputs, *buffers, op.body))


def outputs_of(op: Any) -> list[te.Tensor]:
    return [op.output(n) for n in range(op.num_outputs)]
