"""Gives a CUDA function a twin that keeps its scratch in memory handed in by the caller.

main(x, y) takes its scratch from TVM's pool. If it needs any, the module also has

    main_scratch_bytes(x, y)            how much
    main_with_scratch(x, y, scratch)    the same kernels, with a uint8 array of that size
"""

from typing import Any

import tvm
from tvm import ir, tirx

from schedules.code.buffers import declare_buffer
from schedules.code.function import sequence

BYTES_SUFFIX, TWIN_SUFFIX = "_scratch_bytes", "_with_scratch"
_ALIGNMENT = 256


def with_twins(module: tvm.IRModule) -> tvm.IRModule:
    """For a module whose host and device code are already apart."""
    for var, function in list(module.functions_items()):
        if not function.attrs.get("tirx.is_entry_func"):
            continue
        layout = _Layout()
        body = layout.place(function.body, tirx.IntImm("int64", 0))
        if not layout.ends:
            continue
        twins = {
            TWIN_SUFFIX: ([*function.params, layout.scratch], body, None),
            BYTES_SUFFIX: (function.params, tirx.Return(layout.size()), ir.PrimType("int64")),
        }
        attrs = {key: value for key, value in function.attrs.items() if "entry" not in key}
        for suffix, parts in twins.items():
            name = var.name_hint + suffix
            module[name] = tirx.PrimFunc(*parts).with_attr(attrs | {"global_symbol": name})
    return module


class _Layout:
    """Allocations nest, so each one starts where those around it end."""

    def __init__(self) -> None:
        self.scratch = declare_buffer("scratch", [tirx.Var("scratch_size", "int64")], "uint8")
        self.ends: list[Any] = []

    def size(self) -> Any:
        return tirx.max(*self.ends) if len(self.ends) > 1 else self.ends[0]

    def place(self, body: Any, start: Any) -> Any:
        placed = []
        for statement in tirx.stmt_list(body):
            if isinstance(statement, tirx.AllocBuffer) and statement.buffer.scope() == "global":
                buffer = statement.buffer
                address = tirx.op.address_of(tirx.BufferLoad(self.scratch, [start]))
                statement = tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, address))
                start += _rounded_bytes(buffer)
                self.ends.append(start)
            elif isinstance(statement, tirx.For):
                inner = self.place(statement.body, start)
                bounds = statement.loop_var, statement.min, statement.extent
                statement = tirx.For(*bounds, statement.kind, inner, step=statement.step)
            placed.append(statement)
        return sequence(placed)


def _rounded_bytes(buffer: Any) -> Any:
    size = tirx.IntImm("int64", tvm.DataType(str(buffer.ty.dtype)).itemsize)
    for extent in buffer.ty.shape:
        size *= extent.astype("int64")
    return tirx.truncdiv(size + (_ALIGNMENT - 1), _ALIGNMENT) * _ALIGNMENT
