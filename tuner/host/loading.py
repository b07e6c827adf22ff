"""Loads compiled code from bytes, and points it at other threads and memory than TVM's.

Generated code reaches both through function pointers, which TVM's loader fills in.
"""

import contextlib
import ctypes
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import tvm

from adjoint.ir.tvm import private

LAUNCH = "__TVMBackendParallelLaunch"
ALLOCATE, FREE = "__TVMBackendAllocWorkspace", "__TVMBackendFreeWorkspace"

Hooks = Mapping[str, int]
"""Addresses for those pointers."""

_serial_numbers = itertools.count()


def load_ir(text: str, hooks: Hooks | None = None) -> Any:
    """With `hooks`, the module holds addresses in this process, so it must not be saved."""
    for name, address in (hooks or {}).items():
        if uses(text, name):
            constant = f"@{name} = private constant ptr inttoptr (i64 {address} to ptr)"
            text = rewritten(text, rf"(?m)^@{name} = .*$", constant)
            text = rewritten(text, rf"@{name}\b", f"@{name}.hooked")
    with _as_file(text.encode()) as path:
        return private.function("load_ll")(path, "ll")


def load_library(content: bytes, hooks: Hooks) -> Any:
    with _as_file(content) as path:
        module = private.function("load_so")(path, "so")
        library = ctypes.CDLL(path)
    for name, address in hooks.items():
        with contextlib.suppress(ValueError):  # it has no use for this one
            ctypes.c_void_p.in_dll(library, name).value = address
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))  # it now goes with the module
    return module


def uses(text: str, hook: str) -> bool:
    return f"ptr @{hook}" in text


def rewritten(text: str, pattern: str, replacement: str) -> str:
    text, count = re.subn(pattern, replacement, text)
    if not count:
        raise RuntimeError(
            f"TVM {tvm.__version__} wrote LLVM IR in which nothing is like {pattern}"
        )
    return text


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """A fresh name each time: the dynamic loader answers a name it knows with the old library.

    Linux keeps the file in memory, as the temporary folder may be full or forbid running code.
    """
    if not hasattr(os, "memfd_create"):
        with tempfile.NamedTemporaryFile() as named:
            named.write(content)
            named.flush()
            yield named.name
        return
    with open(os.memfd_create("kernel"), "wb") as file:
        file.write(content)
        file.flush()
        # Descriptors are reused, so a number is spelled in steps that lead nowhere.
        detour = f"{next(_serial_numbers):b}".replace("0", "/").replace("1", "./")
        yield f"/proc/self/fd/{detour}{file.fileno()}"
