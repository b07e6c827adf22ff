"""The most memory that one step holds, in bytes: its results and its scratch. Needs glibc."""

import ctypes
import gc
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tuner import buffers

Step = Callable[[], object]


def peak(step: Step) -> int:
    """How far the step raises the resident memory, once all that was free is given back."""

    def high_water_mark() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water_mark()
    step()
    return high_water_mark() - before


def pooled_peak(step: Step) -> int:
    """Our results and scratch stay in pools after use. From empty pools, that is the peak."""
    gc.collect()
    buffers.release()

    def rise() -> int:
        before = _allocated()
        step()
        return _allocated() - before

    # TVM keeps scratch memory for each calling thread, so a new one must allocate it all.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(rise).result()


def gpu_peak(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _allocated() -> int:
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    *_, mapped, _, _, in_heaps, _, _ = mallinfo().counts
    return int(mapped + in_heaps)
