"""Loop programs to TIR for a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from adjoint.ir.expr import TRUE, Expr, Tensor, axis
from adjoint.ir.stage import Opaque
from schedules.code.buffers import declare_buffer
from schedules.code.function import FunctionBuilder, sblock, sequence
from schedules.code.statements import Block, Grid, If, Perform
from schedules.code.storage import Slot
from schedules.code.values import storage_dtype
from schedules.cuda.emit.emitter import CudaEmitter
from schedules.cuda.emit.extern import on_gpu
from schedules.cuda.emit.statements import (
    DYNAMIC,
    Alias,
    AtomicAdd,
    Ptx,
    Report,
    Resident,
    counter,
    launch,
)
from schedules.cuda.emit.twins import REPORT
from schedules.cuda.gpu import ALIGNMENT, Gpu
from schedules.machine import Machine

_SHARED_ALIGNMENTS = {"shared": 32, DYNAMIC: 1024}  # a swizzle repeats after 1024 bytes


@dataclass(frozen=True)
class _Native(Perform):
    """The TIR that `make` gives for the value of `call`."""

    make: Callable[[Any], Any]


class CudaFunctionBuilder(FunctionBuilder):
    def __init__(
        self, machine: Machine, tensors: Sequence[Tensor], scalars: Sequence[Expr], body: Block
    ) -> None:
        self._emitter = CudaEmitter(Gpu.of(machine))
        self._on_host, self._wanted = True, TRUE
        super().__init__(self._emitter, tensors, scalars, body)

    def _parameter(self, tensor: Tensor) -> Any:
        """A misaligned vector access would poison the whole CUDA context, so it is refused here."""
        buffer = super()._parameter(tensor)
        low_bits = tirx.IntImm("int64", ALIGNMENT - 1)
        excess = tirx.call_llvm_pure_intrin("handle", "llvm.ptrmask", buffer.data, low_bits)
        aligned = tirx.op.isnullptr(excess)
        message = f"every CUDA argument must start on a {ALIGNMENT}-byte boundary"
        check = tirx.AssertStmt(aligned, ir.StringImm("ValueError"), [ir.StringImm(message)])
        self._values.statements.append(check)
        return buffer

    def _allocation(self, slot: Slot, scope: str) -> Any:
        if scope not in _SHARED_ALIGNMENTS:
            return super()._allocation(slot, scope)
        (tensor,) = slot.tensors
        shape, dtype = [slot.elements.value], storage_dtype(slot.dtype)
        self._values.buffers[tensor] = buffer = tirx.decl_buffer(
            shape,
            dtype,
            tensor.name,
            scope=scope,
            data_alignment=_SHARED_ALIGNMENTS[scope],
            layout=None,
        )
        return tirx.AllocBuffer(buffer)

    def _statement(self, statement: Any) -> None:
        match statement:
            case AtomicAdd(pairs):
                self._emitter.add_atomically(pairs)
            case Ptx():
                self._emitter.issue(statement)
            case Resident(body=body, blocks=blocks):
                limit = "tirx.launch_bounds_min_blocks_per_sm", tirx.IntImm("int32", blocks)
                self._values.statements.append(tirx.AttrStmt(0, *limit, self._block(body)))
            case If(test, body, otherwise) if self._on_host and test.tensors:
                # The host would have to wait for the GPU, so each kernel makes the test itself.
                outer = self._wanted
                for self._wanted, branch in (outer & test, body), (outer & ~test, otherwise):
                    self._values.statements.append(self._block(branch))
                self._wanted = outer
            case Alias(body=body, pairs=pairs):
                self._values.buffers |= {alias: self._values.buffers[t] for t, alias in pairs}
                self._values.statements.append(self._block(body))
            case Report(pairs):
                self._report(pairs)
            case _Native(thread, make):
                self._values.statements.append(make(self._values.scalar(thread)))
            case _:
                super()._statement(statement)

    def _grid(self, grid: Grid) -> Any:
        if self._wanted is not TRUE:
            grid = replace(grid, body=[If(self._wanted, grid.body)])
        self._on_host = False
        kernel = super()._grid(grid)
        self._on_host = True
        return kernel

    def _report(self, pairs: Sequence[tuple[Expr, Expr]]) -> None:
        address, first = (tirx.Var(name, "int64") for name in REPORT)
        word = declare_buffer("reported", [1], "int32")
        pointer = tirx.reinterpret(word.data.ty, address.astype("uint64"))

        def tell(flag: Expr, number: Expr) -> Any:
            written = tirx.BufferStore(word, (first + number.value).astype("int32"), [0])
            trap = tirx.Evaluate(tirx.call_extern("int32", "__trap"))
            is_set = tirx.BufferLoad(self._values.buffers[flag.value], [0]) > 0
            return tirx.IfThenElse(is_set, tirx.IfThenElse(address == 0, trap, written), None)

        # The first check speaks last, as on a CPU it is the one that is heard.
        told = [tirx.DeclBuffer(word, data=pointer), *(tell(*pair) for pair in reversed(pairs))]
        bindings = [tirx.Bind(var, tirx.IntImm("int64", 0)) for var in (address, first)]
        self._values.statements += [*bindings, self._launch(1, 1, lambda _: sequence(told))]

    def _opaque(self, stage: Opaque) -> Any:
        return sblock("opaque", on_gpu(super()._opaque(stage).block.body, self._launch))

    def _launch(self, blocks: int, threads: int, make: Callable[[Any], Any]) -> Any:
        block, thread = counter("block_number", blocks), axis("thread", threads)
        grid = launch([block], thread, {}, [_Native(block * threads + thread, make)])
        return sblock("launch", self._grid(grid))  # apart from any loop of the host around it
