"""NumPy, PyTorch and TVM arrays behind one interface."""

import abc
import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from adjoint.ir.expr import numpy_dtype
from adjoint.ir.tvm import private
from schedules.cuda.gpu import ALIGNMENT
from tuner import buffers
from tuner.runtime.entries import Entries
from tuner.runtime.signature import Shape


class Kind(abc.ABC):
    """One library's arrays. All of them have `shape`, `dtype` and `device`."""

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def place(self, array: Any) -> str:
        """ "cpu", or a device such as "cuda:0"."""
        return str(array.device).replace("cpu:0", "cpu")

    def launcher(self, entries: Entries, device: Any) -> Callable[..., None]:
        """What runs a CUDA kernel on these arrays. TVM's own take scratch from TVM's pool."""
        return entries.pooled()

    @abc.abstractmethod
    def argument(self, array: Any) -> Any:
        """What compiled code can take: the same memory, unless its layout forces a copy."""

    @abc.abstractmethod
    def allocator(self, shape: Shape, dtype: str, device: Any) -> Callable[[], Any]: ...

    @abc.abstractmethod
    def is_dense(self, array: Any) -> bool:
        """Whether `argument` gives the array's own memory."""

    def is_writable(self, array: Any) -> bool:
        return True

    def overlap(self, a: Any, b: Any) -> bool:
        """Whether two dense arrays share memory."""
        return bool(-self.nbytes(a) < a.data_ptr() - b.data_ptr() < self.nbytes(b))

    def nbytes(self, array: Any) -> int:
        return int(array.nbytes)

    @abc.abstractmethod
    def deliver(self, result: Any, out: Any) -> None:
        """Leaves a kernel's result in `out`, which it may already be."""


class NumPyKind(Kind):
    def dtype(self, array: Any) -> str:
        return str(array.dtype.name)

    def argument(self, array: Any) -> Any:
        if array.flags.carray and array.dtype.isbuiltin == 1:
            return array
        if not self.is_dense(array):
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        name = array.dtype.name
        bits = array.view("uint16") if name == "bfloat16" else array
        if not bits.flags.writeable:  # DLPack refuses these, though inputs are only read
            interface = bits.__array_interface__ | {"data": (bits.ctypes.data, False)}
            bits = np.asarray(SimpleNamespace(__array_interface__=interface, owner=bits))
        return (
            private.view(tvm_ffi.from_dlpack(bits), bits.shape, name)
            if name == "bfloat16"
            else bits
        )

    def allocator(self, shape: Shape, dtype: str, device: Any) -> Callable[[], Any]:
        empty = buffers.empty if _is_pooled(shape, dtype) else np.empty
        return functools.partial(empty, shape, numpy_dtype(dtype))

    def is_dense(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative)

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def overlap(self, a: Any, b: Any) -> bool:
        return bool(np.may_share_memory(a, b))

    def deliver(self, result: Any, out: Any) -> None:
        if result is not out:
            np.copyto(out, result)


class TorchKind(Kind):
    """TVM's FFI launches on PyTorch's current stream whenever it is handed a CUDA tensor."""

    @functools.cached_property
    def _torch(self) -> Any:
        return sys.modules["torch"]

    def launcher(self, entries: Entries, device: Any) -> Callable[..., None]:
        cuda = self._torch.cuda
        launch = entries.with_scratch(
            lambda size: self.allocator((size,), "uint8", device),
            lambda: cuda.current_stream(device).synchronize(),
        )

        def launch_there(*args: Any) -> None:
            with cuda.device(device):  # TVM switches to the arrays' GPU, and would stay there
                launch(*args)

        return launch_there if cuda.device_count() > 1 else launch

    def argument(self, array: Any) -> Any:
        if self.is_dense(array):
            return array
        return array.detach().clone(memory_format=self._torch.contiguous_format)

    def allocator(self, shape: Shape, dtype: str, device: Any) -> Callable[[], Any]:
        torch, element = self._torch, getattr(self._torch, dtype)
        if device.type != "cpu":
            return functools.partial(torch.empty, shape, dtype=element, device=device)
        if not _is_pooled(shape, dtype):  # this parses its arguments in half the time of `empty`
            return functools.partial(
                torch.empty_like, torch.empty(shape, dtype=element, device=device)
            )
        return functools.partial(buffers.empty_tensor, torch, shape, element)

    def is_dense(self, array: Any) -> bool:
        aligned = array.is_cpu or array.data_ptr() % ALIGNMENT == 0
        return bool(aligned and array.is_contiguous() and not array.is_neg())

    def deliver(self, result: Any, out: Any) -> None:
        if result is out:  # autograd must learn that a tensor it saved has changed
            self._torch.autograd.graph.increment_version(out)
        else:
            out.detach().copy_(result)


class TvmKind(Kind):
    def argument(self, array: Any) -> Any:
        return array if array.is_contiguous() else tvm.runtime.tensor(np.from_dlpack(array))

    def allocator(self, shape: Shape, dtype: str, device: Any) -> Callable[[], Any]:
        return functools.partial(tvm.runtime.empty, shape, dtype, device)

    def is_dense(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def is_writable(self, array: Any) -> bool:
        return self.is_dense(array)

    def nbytes(self, array: Any) -> int:
        return int(math.prod(array.shape) * array.dtype.itemsize)

    def deliver(self, result: Any, out: Any) -> None:
        if result is not out:
            result.copyto(out)


NUMPY, TORCH, TVM = NumPyKind(), TorchKind(), TvmKind()


def _is_pooled(shape: Shape, dtype: str) -> bool:
    return math.prod(shape) * numpy_dtype(dtype).itemsize >= buffers.SMALLEST_POOLED


def kind_of(value: Any) -> Kind | None:
    if isinstance(value, np.ndarray):
        return NUMPY
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return TORCH
    return TVM if isinstance(value, tvm_ffi.Tensor) else None


def adopt(value: Any, dtype: str, label: str) -> Any:
    """`value` as an array of a known kind. Scalars and any DLPack producer will do."""
    if kind_of(value):
        return value
    if isinstance(value, np.generic):
        return np.asarray(value)
    if isinstance(value, int | float):
        return np.asarray(
            value, numpy_dtype(dtype) if "float" in dtype or type(value) is not float else None
        )
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"{label} must be an array, not {type(value).__name__}")
    on_cpu = value.__dlpack_device__()[0] == tvm_ffi.DLDeviceType.kDLCPU
    if not on_cpu:
        return tvm_ffi.from_dlpack(value)
    # NumPy takes no bfloat16 by DLPack, but does by its own protocol.
    return (
        np.asarray(value)
        if "bfloat16" in str(getattr(value, "dtype", ""))
        else np.from_dlpack(value)
    )


def to_numpy(value: Any, dtype: str, label: str) -> Any:
    """A dense copy of any array on the host."""
    array = adopt(value, dtype, label)
    if kind_of(array) is TORCH:
        array = tvm_ffi.from_dlpack(TORCH.argument(array.detach().cpu()))
    return np.array(array.numpy() if kind_of(array) is TVM else array, order="C")
