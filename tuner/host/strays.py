"""Errors for indices that are out of range, in the user's own names.

A GPU finds one after the call has returned. It then writes a number to a word of host memory,
which every later call looks at, so nobody waits.
"""

import ctypes
import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi

_messages: list[str] = [""]  # by the number that a GPU writes; 0 means that all is well
_adding = threading.Lock()
_word = ctypes.c_int32()


def explaining(
    function: Callable[..., Any], messages: Sequence[str], sizes: Mapping[str, int]
) -> Callable[..., None]:
    """Compiled code knows its checks only by number."""

    def call(*args: Any) -> None:
        try:
            function(*args)
        except (IndexError, ValueError) as error:
            if not (number := re.search(r"\(check (\d+)\)", str(error))):
                raise
            message = messages[int(number[1])]
            if isinstance(error, ValueError) and sizes:
                message += f", as {', '.join(f'{name} = {n}' for name, n in sizes.items())}"
            raise type(error)(message) from None

    return call


@functools.cache
def report_arguments(messages: tuple[str, ...]) -> tuple[int, int]:
    """For a CUDA kernel with these checks: the word's address, and the number of the first."""
    with _adding:
        _messages.extend(messages)
        return _pinned().data_ptr(), len(_messages) - len(messages)


@functools.cache
def _pinned() -> Any:
    global _word
    memory = tvm.runtime.empty((1,), "int32", tvm.device(tvm_ffi.DLDeviceType.kDLCUDAHost, 0))
    word = ctypes.c_int32.from_address(memory.data_ptr())
    word.value, _word = 0, word
    return memory


def raise_pending() -> None:
    if number := _word.value:
        _word.value = 0
        raise IndexError(f"{_messages[number]} (found on the GPU, maybe in an earlier call)")
