"""Loop programs to a PrimFunc, and the `s_tir.Schedule` that maps its grids onto threads."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from adjoint.ir import build
from adjoint.ir.expr import INDEX, Expr, Tensor, const
from adjoint.ir.stage import Opaque
from schedules.code.buffers import allocation, declare_buffer
from schedules.code.statements import (
    REGISTER,
    Allocate,
    Assign,
    Block,
    Call,
    Grid,
    If,
    Let,
    Loop,
    Perform,
    Prefetch,
    Require,
)
from schedules.code.storage import Slot, assign_slots
from schedules.code.values import ValueEmitter, convert, prefetch, storage_dtype, vector_type
from schedules.nests.nest import element_count

C_SIGNATURE = 2  # any calling convention but the default keeps it


class FunctionBuilder:
    """Builds "main", which takes `tensors` and then `scalars`."""

    def __init__(
        self, values: ValueEmitter, tensors: Sequence[Tensor], scalars: Sequence[Expr], body: Block
    ) -> None:
        self._values = values
        self._grids: list[Grid] = []
        for size in (*scalars, *(v for t in tensors for extent in t.shape for v in extent.vars)):
            values.variables.setdefault(size, tirx.Var(size.name, INDEX))
        params = [self._parameter(tensor) for tensor in tensors]
        statements = values.framed(lambda: self._block(body))
        params += [values.variables[size] for size in scalars]
        function = self._function(params, sequence([*values.statements, *statements]))
        attrs = {"global_symbol": "main", "s_tir": True, "tirx.noalias": True}
        self.module = tvm.IRModule({"main": function.with_attr(attrs)})

    def schedule(self) -> s_tir.Schedule:
        schedule = s_tir.Schedule(self.module, enable_check=False)
        for n, grid in enumerate(self._grids):
            loops = schedule.get_loops(schedule.get_sblock(f"kernel{n}"))
            if grid.threads:
                for loop, thread in zip(loops, grid.threads, strict=True):
                    schedule.bind(loop, thread)
            else:
                schedule.parallel(schedule.fuse(*loops) if len(loops) > 1 else loops[0])
        return schedule

    def _function(self, parameters: list[Any], body: Any) -> Any:
        return tirx.PrimFunc(parameters, sblock("root", body))

    def _parameter(self, tensor: Tensor) -> Any:
        values = self._values
        shape = [self._extent(extent) for extent in tensor.shape]
        buffer = declare_buffer(tensor.name, shape, tensor.dtype)
        elements = self._extent(element_count(tensor.shape))
        flat = declare_buffer(f"{tensor.name}_flat", [elements], storage_dtype(tensor.dtype))
        data = buffer.data
        if storage_dtype(tensor.dtype) != tensor.dtype:
            data = tirx.reinterpret(flat.data.ty, data)
        values.statements.append(tirx.DeclBuffer(flat, data=data))
        values.buffers[tensor] = flat
        return buffer

    def _extent(self, extent: Expr) -> Any:
        """A size as one TIR expression with no bindings, as a shape or a grid needs."""
        plain = ValueEmitter()
        plain.variables = self._values.variables
        value = convert(plain.scalar(extent), INDEX)
        for binding in reversed(plain.statements):
            value = replace_vars(value, {binding.var: binding.value})
        return value

    def _block(self, block: Block) -> Any:
        outer, self._values.statements = self._values.statements, []
        for statement in block:
            self._statement(statement)
        emitted, self._values.statements = self._values.statements, outer
        return sequence(emitted)

    def _statement(self, statement: Any) -> None:
        values = self._values
        match statement:
            case Assign(pairs):
                values.assign(pairs)
                return
            case Loop(var, body, start, stop):
                start = const(0) if start is None else start
                count = (var.extent if stop is None else stop) - start
                dtype = values.width(var, start, count)
                bounds = [convert(values.scalar(bound), dtype) for bound in (start, count)]
                emitted = tirx.For(self._declare(var, dtype), *bounds, 0, self._block(body))
            case Grid():
                emitted = self._grid(statement)
            case Let(var, value, body):
                bound = convert(values.scalar(value), values.width(var))
                values.statements.append(tirx.Bind(self._declare(var, values.width(var)), bound))
                emitted = self._block(body)
            case If(condition, body, otherwise):
                test = values.scalar(condition)
                alternative = self._block(otherwise) if otherwise else None
                emitted = tirx.IfThenElse(test, self._block(body), alternative)
            case Allocate():
                emitted = self._allocate(statement)
            case Perform(call):
                emitted = tirx.Evaluate(values.scalar(call))
            case Prefetch(tensor, position):
                element = tirx.BufferLoad(values.buffers[tensor], [values.scalar(position)])
                emitted = tirx.Evaluate(prefetch(tirx.address_of(element)))
            case Require(condition, error, message):
                holds = values.scalar(condition)
                emitted = tirx.AssertStmt(holds, ir.StringImm(error), [ir.StringImm(message)])
            case Call(symbol, tensors, sizes):
                arguments = [values.buffers[tensor].data for tensor in tensors]
                arguments += [values.variables[size] for size in sizes]
                failed = tirx.NE(tirx.call_extern("int32", symbol, *arguments), _int32(0))
                emitted = tirx.IfThenElse(failed, tirx.Evaluate(tirx.tvm_throw_last_error()), None)
            case Opaque():
                emitted = self._opaque(statement)
        values.statements.append(emitted)

    def _declare(self, var: Expr, dtype: str) -> Any:
        self._values.variables[var] = tirx.Var(var.name, dtype)
        return self._values.variables[var]

    def _grid(self, grid: Grid) -> Any:
        name = f"kernel{len(self._grids)}"
        self._grids.append(grid)
        dtypes = [self._values.width(var, var.extent) for var in grid.vars]
        loop_vars = list(map(self._declare, grid.vars, dtypes))
        emitted = sblock(name, sequence(self._values.framed(lambda: self._block(grid.body))))
        for var, loop_var, dtype in reversed(list(zip(grid.vars, loop_vars, dtypes, strict=True))):
            extent = convert(self._extent(var.extent), dtype)
            emitted = tirx.For(loop_var, tirx.IntImm(dtype, 0), extent, 0, emitted)
        return emitted

    def _allocate(self, allocate: Allocate) -> Any:
        if allocate.scope == "global":
            slots = assign_slots(allocate.tensors, allocate.body)
        else:
            slots = [Slot(t.dtype, element_count(t.shape), [t], 0) for t in allocate.tensors]
        allocations = [self._allocation(slot, allocate.scope) for slot in slots]
        # The scope ends the allocations' lifetime, which would otherwise be the enclosing block's.
        grids = len(self._grids)
        scope = sblock("scope", sequence([*allocations, self._block(allocate.body)]))
        if len(self._grids) == grids:
            return scope
        # Without a loop in between, scheduling a grid would change the original module in place.
        # TVM would drop a plain loop of one turn, and the end of the lifetime with it.
        kept = {"te_adjoint.scope": tirx.IntImm("bool", 1)}
        return tirx.For(tirx.Var("once", "int32"), 0, 1, 0, scope, annotations=kept)

    def _allocation(self, slot: Slot, scope: str) -> Any:
        elements, dtype = build.maximum(slot.elements, 1), storage_dtype(slot.dtype)
        if scope == REGISTER:
            # As an array of scalars, LLVM might split it into its lanes.
            elements, dtype, scope = const(1), vector_type(dtype, elements.value), "local"
        buffer = declare_buffer(slot.tensors[0].name, [self._extent(elements)], dtype, scope)
        self._values.buffers.update(dict.fromkeys(slot.tensors, buffer))
        return allocation(buffer)

    def _opaque(self, stage: Opaque) -> Any:
        """The extern operator's own body, on views of our buffers."""
        # With variables of its own, as a program may hold it twice.
        function = _flattening()(tvm.IRModule({"main": s_tir.renew_defs(stage.op)}))["main"]
        declarations, views = [], {}
        for param, tensor in zip(function.params, stage.inputs + stage.outputs, strict=True):
            for old, extent in zip(param.ty.shape, tensor.shape, strict=True):
                if isinstance(old, ir.Var):
                    views[old] = convert(self._extent(extent), str(old.ty))
            if isinstance(start := param.ty.elem_offset, ir.Var):
                views[start] = tirx.IntImm(str(start.ty), 0)
        for param, tensor in zip(function.params, stage.inputs + stage.outputs, strict=True):
            shape = [replace_vars(extent, views) for extent in param.ty.shape]
            dtype = str(param.ty.dtype)
            views[param] = view = declare_buffer(f"{tensor.name}_view", shape, dtype)
            data = self._values.buffers[tensor].data
            if dtype != storage_dtype(tensor.dtype):
                data = tirx.reinterpret(view.data.ty, data)
            declarations.append(tirx.DeclBuffer(view, data=data))
        body = replace_vars(function.body, views)
        return sblock("opaque", sequence([*declarations, body]))


class PartBuilder(FunctionBuilder):
    """Builds a function for `Call`: it takes bare pointers, checks nothing, and gives a status."""

    def _parameter(self, tensor: Tensor) -> Any:
        elements = self._extent(element_count(tensor.shape))
        flat = declare_buffer(tensor.name, [elements], storage_dtype(tensor.dtype))
        pointer = tirx.Var(tensor.name, flat.data.ty)
        self._values.statements.append(tirx.DeclBuffer(flat, data=pointer))
        self._values.buffers[tensor] = flat
        return pointer

    def _function(self, parameters: list[Any], body: Any) -> Any:
        for key, value in ("device_type", 1), ("device_id", 0):  # the CPU, whose scratch it takes
            body = tirx.AttrStmt(0, key, _int32(value), body)
        function = tirx.PrimFunc(parameters, sblock("root", body), ir.PrimType("int32"))
        return function.with_attr("calling_conv", C_SIGNATURE)


def _int32(value: int) -> Any:
    return tirx.IntImm("int32", value)


def _flattening() -> Any:
    passes = [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.VectorizeLoop(),
        tirx.transform.BF16ComputeLegalize(),
    ]
    return tvm.ir.transform.Sequential(passes)


def replace_vars(node: Any, variables: dict[Any, Any]) -> Any:
    return tvm_ffi.structural_map(node, (ir.Var, lambda var: variables.get(var, var)))


def find_nodes(node: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def sblock(name: str, body: Any) -> Any:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], name, body))


def sequence(statements: list[Any]) -> Any:
    flat = [part for s in statements for part in (s.seq if type(s) is tirx.SeqStmt else (s,))]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(0)
