"""Links the LLVM modules of one kernel in memory, and makes their machine code side by side.

TVM's loader resolves no symbol across modules. So a part writes its functions' addresses to a
table, and the entry's module copies them into pointers of its own, which it calls through.
"""

import ctypes
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from schedules.resources import available_cores
from tuner.host.loading import Hooks, load_ir

_LINK = """
define i32 @__tvm_ffi_link(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
{}  ret i32 0
}}
"""


def modules_in(source: str) -> list[str]:
    """The entry's comes first."""
    return re.split(r"(?m)^(?=; ModuleID)", source)[1:]


def linked(source: str, hooks: Hooks) -> Any:
    """The module holds addresses in this process, so it must not be saved."""
    entry, *parts = modules_in(source)
    if not parts:
        return load_ir(entry, hooks)
    symbols = re.findall(r"(?m)^declare i32 @(part_\w+)\(", entry)
    table = (ctypes.c_void_p * len(symbols))()
    slots = {
        symbol: f"ptr inttoptr (i64 {ctypes.addressof(table) + 8 * n} to ptr)"
        for n, symbol in enumerate(symbols)
    }
    texts = [_reading(entry, slots), *(_writing(part, slots) for part in parts)]

    def compiled(text: str) -> Any:
        (module := load_ir(text, hooks))["link"]
        return module

    with ThreadPoolExecutor(available_cores()) as threads:
        module, *others = threads.map(compiled, texts)
    for other in others:
        other["link"]()
        module.import_module(other)
    module["link"]()
    return module


def _writing(part: str, slots: dict[str, str]) -> str:
    own = re.findall(r"(?m)^define [^@]*@(part_[0-9a-f]+)\(", part)
    return part + _LINK.format("".join(f"  store ptr @{name}, {slots[name]}\n" for name in own))


def _reading(entry: str, slots: dict[str, str]) -> str:
    numbers = itertools.count()

    def indirect(call: re.Match[str]) -> str:
        if call[2] not in slots:
            return call[0]
        callee = f"%callee.{next(numbers)}"
        return f"  {callee} = load ptr, ptr @{call[2]}.address\n{call[1]}{callee}("

    entry = re.sub(r"(?m)^( .*call i32 )@(part_\w+)\(", indirect, entry)
    copies = (
        f"  %{name} = load ptr, {slot}\n  store ptr %{name}, ptr @{name}.address\n"
        for name, slot in slots.items()
    )
    pointers = "".join(f"@{name}.address = private global ptr null\n" for name in slots)
    return entry + pointers + _LINK.format("".join(copies))
