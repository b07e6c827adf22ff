"""Large scratch of CPU kernels, kept for any thread's next call until it is released.

TVM's pool serves one thread and frees nothing, so it is left only the small blocks.
"""

import ctypes
import functools
import os

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from tuner.host import native
from tuner.host.native import Value, call, when
from tuner.host.threads import acquire, semaphore

SMALLEST_KEPT = 1 << 21
_HEADER = 64  # bytes before each block, which hold its size, or 0 if it is TVM's
_SLOTS = 64
_CPU, _UINT, _BITS = 1, 1, 8

_idle = (ctypes.c_int64 * _SLOTS)()  # the addresses of headers, and 0 in an empty slot
_lock = ctypes.c_int64()  # the address of a semaphore
_libc = ctypes.CDLL(None)


def _allocate(_kind: Value, _device: Value, size: Value, *_hints: Value) -> Value:
    block = native.on_stack([0])
    with T.If(size < SMALLEST_KEPT):
        with T.Then():
            pooled = "TVMBackendAllocWorkspace", _CPU, 0, size + _HEADER, _UINT, _BITS
            block[0] = call(*pooled, result="int64")
            native.words_at(block[0])[0] = 0
        with T.Else():
            _take_idle(block, size)
            with when(block[0] == 0):
                status = call("posix_memalign", block.address, _HEADER, size + _HEADER)
                with when(status == 0):
                    native.words_at(block[0])[0] = size
    return T.bind(tirx.Select(block[0] == 0, block[0], block[0] + _HEADER))


def _take_idle(block: native.Words, size: Value) -> None:
    """The smallest that fits. If none does, the largest is freed: growth leaves no trail."""
    idle, lock = native.words_at(ctypes.addressof(_idle)), _semaphore()
    best = native.on_stack([-1, -(2**62)])  # its slot and its merit
    acquire(lock)
    with T.serial(0, _SLOTS) as slot, when(idle[slot] != 0):
        spare = T.bind(native.words_at(idle[slot])[0] - size)
        merit = T.bind(tirx.Select(spare >= 0, 2**62 - spare, spare))
        with when(merit > best[1]):
            best[0], best[1] = slot, merit
    with when(best[0] >= 0):
        block[0], idle[best[0]] = idle[best[0]], 0
    call("sem_post", lock)
    with when(best[1] < 0):
        call("free", block[0])
        block[0] = 0


def _free(_kind: Value, _device: Value, start: Value) -> None:
    block = native.on_stack([start - _HEADER])
    with T.If(native.words_at(block[0])[0] == 0):
        with T.Then():
            call("TVMBackendFreeWorkspace", _CPU, 0, block[0])
        with T.Else():
            idle, lock = native.words_at(ctypes.addressof(_idle)), _semaphore()
            acquire(lock)
            with T.serial(0, _SLOTS) as slot, when(idle[slot] == 0):
                idle[slot], block[0] = block[0], 0
            call("sem_post", lock)
            call("free", block[0])  # if there was no room


def _semaphore() -> Value:
    return T.bind(native.words_at(ctypes.addressof(_lock))[0])


@functools.cache
def allocator() -> tuple[int, int]:
    """The addresses of a TVMBackendAllocWorkspace and a TVMBackendFreeWorkspace."""
    return (
        native.address_of(_allocate, "int32", "int32", "int64", "int32", "int32"),
        native.address_of(_free, "int32", "int32", "int64"),
    )


def release() -> None:
    lock = ctypes.c_void_p(_lock.value)
    while _libc.sem_wait(lock):  # a signal ended the wait
        pass
    blocks, _idle[:] = list(_idle), [0] * _SLOTS
    _libc.sem_post(lock)
    for block in blocks:
        _libc.free(ctypes.c_void_p(block))


def _unlock() -> None:
    _lock.value = semaphore(1)


_unlock()
os.register_at_fork(after_in_child=_unlock)  # another thread may have held it
