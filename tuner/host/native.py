"""Small functions with C's calling convention, written in TIR. They run without the GIL."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import ir, s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from adjoint.ir.tvm import private
from schedules.code.buffers import allocation, declare_buffer
from schedules.code.function import C_SIGNATURE
from tuner.host.loading import load_ir, rewritten

Value = Any
"""A TIR expression. Pointers are int64, as both travel in the same registers."""


def address_of(body: Callable[..., Value | None], *parameters: str) -> int:
    """Compiles the statements that `body` emits, given a variable of each of those types.

    The function returns the int64 that `body` does. If that is None, it returns a status.
    """
    variables = [tirx.Var(f"x{n}", dtype) for n, dtype in enumerate(parameters)]
    with IRBuilder() as builder, T.seq_scope():
        if (result := body(*variables)) is not None:
            call("give", result)
    function = tirx.PrimFunc(variables, builder.get().body, ir.PrimType("int32"))
    functions = {
        "native": function.with_attr("calling_conv", C_SIGNATURE),
        "locate": tirx.PrimFunc([], tirx.Return(tirx.call_extern("int64", "address_of_native"))),
    }
    module = tvm.IRModule({n: f.with_attr("global_symbol", n) for n, f in functions.items()})
    target = tvm.target.Target({"kind": "llvm", "opt-level": 0})
    module = tirx.transform.BindTarget(target.with_host(target))(module)
    module = s_tir.pipeline.finalize_host_passes()(tirx.transform.MakePackedAPI()(module))
    text = private.function("build_llvm")(module, target).inspect_source("ll")
    # TIR cannot take a function's address, call one or return a value, so externs stand in.
    text = rewritten(
        text, r"(?:tail )?call i64 @address_of_native\(\)", "ptrtoint ptr @native to i64"
    )
    if "@call_pointer" in text:
        text = rewritten(text, r"call i32 @call_pointer\(ptr ([^,]+), ", r"call i32 \1(")
    if result is not None:
        text = rewritten(text, r"(?m)^(define .*)i32 @native\(", r"\1i64 @native(")
        text = rewritten(
            text, r"%\w+ = (?:tail )?call i32 @give\((.*?)\)[^}]*?ret i32 0", r"ret \1"
        )
    loaded = load_ir(text)
    private.function("keep_loaded")(loaded)  # threads run it until the process ends
    return int(loaded["locate"]())


def call(name: str, *arguments: Value, result: str = "int32") -> Value:
    """Calls a function of the C library or of TVM's runtime now, and gives its result."""
    return T.bind(tirx.call_extern(result, name, *map(_typed, arguments)))


def call_at(address: Value, *arguments: Value) -> Value:
    return call("call_pointer", tirx.reinterpret("handle", _typed(address)), *arguments)


def words_at(address: Value, dtype: str = "int64") -> Words:
    buffer = declare_buffer("words", [2**20], dtype)
    T.add_to_parent(tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, _typed(address))))
    return Words(buffer)


def on_stack(values: Sequence[Value], dtype: str = "int64") -> Words:
    buffer = tirx.decl_buffer([len(values)], dtype, scope="local", data_alignment=8, layout=None)
    T.add_to_parent(allocation(buffer))
    words = Words(buffer)
    for n, value in enumerate(values):
        words[n] = value
    return words


class Words:
    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __getitem__(self, index: Value) -> Value:
        return tirx.BufferLoad(self._buffer, [_typed(index)])

    def __setitem__(self, index: Value, value: Value) -> None:
        stored = _typed(value).astype(str(self._buffer.ty.dtype))
        T.add_to_parent(tirx.BufferStore(self._buffer, stored, [_typed(index)]))

    @property
    def address(self) -> Value:
        return tirx.reinterpret("int64", self._buffer.data)


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def fail_unless(condition: Value) -> None:
    """Ends a launch with an error. The thread that met the cause cannot hand it over."""
    complaint = ir.StringImm("a kernel failed on another thread, most likely for lack of memory")
    # TVM's Python signature has the first two the wrong way round.
    T.add_to_parent(tirx.AssertStmt(condition, ir.StringImm("RuntimeError"), [complaint]))


def _typed(value: Value) -> Value:
    return tirx.const(value, "int64") if isinstance(value, int) else value
