"""Gives a CUDA function twins that launch the same kernels, but take more from the caller.

main(x, y) takes its scratch from TVM's pool, and traps at an index that is out of range.

    main_with_report(x, y, address, first)    if it checks indices: check n instead writes
                                              first + n to the int32 at that address
    main_scratch_bytes(x, y)                  if it needs scratch: how much
    main_with_scratch(x, y, scratch, ...)     takes that many uint8, and any report's arguments
"""

import functools
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from schedules.code.buffers import declare_buffer
from schedules.code.function import sequence

WITH_REPORT, SCRATCH_BYTES, WITH_SCRATCH = "_with_report", "_scratch_bytes", "_with_scratch"
REPORT = "report_address", "report_first"
"""Variables that main binds to zero."""

_ALIGNMENT = 256


def with_twins(module: tvm.IRModule) -> tvm.IRModule:
    """For a module whose host and device code are already apart."""
    for var, function in list(module.functions_items()):
        if not function.attrs.get("tirx.is_entry_func"):
            continue
        layout, params, twins = _Layout(), function.params, {}
        body, report = _unbound(function.body)
        placed = layout.place(body, tirx.IntImm("int64", 0))
        if report:
            twins[WITH_REPORT] = [*params, *report], body, None
        if layout.ends:
            twins[WITH_SCRATCH] = [*params, layout.scratch, *report], placed, None
            twins[SCRATCH_BYTES] = params, tirx.Return(layout.size()), ir.PrimType("int64")
        attrs = {key: value for key, value in function.attrs.items() if "entry" not in key}
        for suffix, parts in twins.items():
            name = var.name_hint + suffix
            module[name] = tirx.PrimFunc(*parts).with_attr(attrs | {"global_symbol": name})
    return module


def _unbound(body: Any) -> tuple[Any, list[Any]]:
    """`body` without its bindings of the report's variables, and those variables."""
    variables = []

    def unbind(binding: Any) -> Any:
        if binding.var.name not in REPORT:
            return binding
        variables.append(binding.var)
        return tirx.Evaluate(0)

    return tvm_ffi.structural_map(body, (tirx.Bind, unbind)), variables


class _Layout:
    """Allocations nest, so each one starts where those around it end."""

    def __init__(self) -> None:
        self.scratch = declare_buffer("scratch", [tirx.Var("scratch_size", "int64")], "uint8")
        self.ends: list[Any] = []

    def size(self) -> Any:
        return functools.reduce(tirx.max, self.ends)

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
