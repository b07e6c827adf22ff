"""The GPUs of this machine, as TVM's runtime sees them."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import re
from pathlib import Path

import tvm

_SHARED_KILOBYTES = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_FEWEST_SHARED_KILOBYTES = 99  # from sm_80 on


@functools.cache
def load_runtime() -> None:
    """TVM looks for libcudart only on the loader's path, where pip does not put it.

    It then goes on without CUDA, in silence. So this finds the library, and tries again.
    """
    if tvm.runtime.enabled("cuda"):
        return
    with contextlib.suppress(ImportError, OSError, RuntimeError):  # no extra, or no driver
        importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudart")
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))


@functools.cache
def architectures() -> tuple[str, ...]:
    """Such as "sm_90", for each GPU in order."""
    load_runtime()
    gpus = itertools.takewhile(lambda gpu: gpu.exist, map(tvm.cuda, itertools.count()))
    return tuple(f"sm_{gpu.compute_version.replace('.', '')}" for gpu in gpus)


def capability(arch: str) -> int:
    """90 for "sm_90" and "sm_90a"."""
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if match is None:
        raise ValueError(f"{arch!r} is not a CUDA architecture such as 'sm_90'")
    return int(match[1])


def runs_on(arch: str, gpu_arch: str) -> bool:
    """Machine code runs on later GPUs of its own generation. With the suffix "a", on no other."""
    wanted, found = capability(arch), capability(gpu_arch)
    return found == wanted or (found > wanted and found // 10 == wanted // 10 and arch[-1] != "a")


def most_shared_bytes(arch: str) -> int:
    """What one block can have, if its kernel asks for more than the usual 48 KB."""
    return _SHARED_KILOBYTES.get(capability(arch), _FEWEST_SHARED_KILOBYTES) * 2**10
