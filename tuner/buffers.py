"""Recycled memory for large outputs. Faulting in fresh pages costs more than most kernels do."""

import contextlib
import ctypes
import math
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schedules.resources import available_bytes
from tuner.host import private_torch, scratch

SMALLEST_POOLED = 1 << 16
MAX_IDLE_BYTES = min(1 << 30, available_bytes() // 8)
MAX_IDLE_BLOCKS = 64
_PAGE, _HUGE = 4096, 1 << 22

# A finalizer can run in any thread, even inside `empty`. So no lock: only atomic dict operations.
_idle: dict[int, NDArray[np.uint8]] = {}
_storages: dict[int, tuple[int, Any]] = {}  # PyTorch's most recent, idle or not, with their sizes


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like np.empty. Large arrays are page-aligned, and reused once no view of them is left."""
    count = math.prod(shape)
    if count * dtype.itemsize < SMALLEST_POOLED:
        return np.empty(shape, dtype)
    block = _take(_capacity(count * dtype.itemsize))
    # The memoryview stops NumPy from passing over the lease when it sets a view's base.
    lease = np.frombuffer(block.data, dtype, count)
    weakref.finalize(lease, _give_back, block).atexit = False
    return lease.reshape(shape)


def empty_tensor(torch: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Like torch.empty. The memory is PyTorch's own, as no other can be resized."""
    size = math.prod(shape) * dtype.itemsize
    storage = _take_storage(size)
    if is_new := storage is None:
        storage = torch.UntypedStorage(size)
        _ask_for_huge_pages(storage.data_ptr(), size)
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)
    _storages[id(storage)] = size, storage
    if is_new:
        _trim(_storages, lambda: sum(size for size, _ in list(_storages.values())))
    return tensor


def _take_storage(size: int) -> Any:
    """One that nothing else refers to, in C++ or in Python, and that is as it was made."""
    for key in reversed(list(_storages)):
        known, storage = _storages.get(key, (0, None))
        is_idle = known == size and private_torch.holders(storage) == 1
        if is_idle and _storages.pop(key, None) is not None and sys.getrefcount(storage) <= 2:
            # Another thread may have taken it, used it and put it back since the first look.
            is_idle = private_torch.holders(storage) == 1 and not storage.is_shared()
            if is_idle and storage.nbytes() == size and storage.resizable():
                return storage
    return None


def _ask_for_huge_pages(start: int, size: int) -> None:
    if size >= _HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
        pages = ctypes.c_void_p(start + -start % _PAGE), ctypes.c_size_t(size - _PAGE)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_HUGEPAGE)


def release() -> None:
    """Frees the outputs' buffers and the kernels' scratch that are waiting to be reused."""
    _idle.clear()
    _storages.clear()
    scratch.release()


def idle_bytes() -> int:
    return sum(block.size for block in list(_idle.values()))


def _capacity(size: int) -> int:
    """Rounds up by at most an eighth, so that nearby batch sizes share blocks."""
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step


def _take(capacity: int) -> NDArray[np.uint8]:
    for key, block in reversed(list(_idle.items())):  # the newest may still be in cache
        if block.size == capacity and _idle.pop(key, None) is not None:
            return block
    memory = np.empty(capacity + _PAGE, np.uint8)  # NumPy asks for huge pages from 4 MiB up
    start = -memory.ctypes.data % _PAGE
    return memory[start : start + capacity]


def _give_back(block: NDArray[np.uint8]) -> None:
    _idle[id(block)] = block
    _trim(_idle, idle_bytes)


def _trim(pool: dict[int, Any], size: Callable[[], int]) -> None:
    while len(pool) > MAX_IDLE_BLOCKS or size() > MAX_IDLE_BYTES:
        with contextlib.suppress(StopIteration, KeyError):  # another thread got there first
            del pool[next(iter(pool.copy()))]
