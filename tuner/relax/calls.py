"""Calls of a formula in a Relax function, and their rule for `relax.transform.Gradient`.

Each call goes to a plain PrimFunc, which carries its tensor expressions as text. So a module
can be saved, transformed and built like any other, and `link` can still compile them afresh.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, te, tirx, topi

from adjoint.ir.tvm import private
from adjoint.ir.tvm.walks import producers_first
from tuner.autograd.passes import Pass, float_positions, positions
from tuner.autograd.tracing import traced
from tuner.autograd.training_step import floats_of, listed_outputs
from tuner.log import program_text

GRAPH = "te_adjoint.graph"
_BACKWARD = "te_adjoint.backward"
_SAVED = "te_adjoint.saved"
_RULE = "te_adjoint"
_NEVER_FUSED = 8  # Relax's kOpaque


def emit(
    builder: relax.BlockBuilder, formula: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Like `builder.emit_te`, and `relax.transform.Gradient` can differentiate the result.

    Relax tensors among the arguments reach `formula` as `te.Tensor`s, and the rest as they are.
    Gives a variable, or a tuple of them if `formula` returns a sequence.
    """
    name = getattr(formula, "__name__", "formula")
    extents: dict[Any, Any] = {}
    tensors: list[Any] = []
    inputs: list[te.Tensor] = []

    def stand_in(value: Any) -> Any:
        if not isinstance(value, ir.Expr) or ir.is_prim_expr(value):
            return value
        tensors.append(builder.normalize(value))
        inputs.append(_placeholder(tensors[-1], f"x{len(inputs)}", extents))
        return inputs[-1]

    returned = traced(formula, *map(stand_in, args), **{k: stand_in(v) for k, v in kwargs.items()})
    forward = Pass(inputs, listed_outputs(returned))
    floats_of(forward.inputs), floats_of(forward.outputs)
    backward = forward.backward(float_positions(inputs), forward.float_outputs)
    saved = forward.worth_saving(backward, on_gpu=True)  # as the target is chosen later
    results = [*forward.outputs, *(t for t in saved if not positions([t], forward.outputs))]
    heads = backward.inputs[-len(forward.float_outputs) :]
    function = _function(inputs, results).with_attr(
        {
            _BACKWARD: program_text.dump([*inputs, *saved, *heads], backward.outputs),
            _SAVED: positions(saved, results),
        }
    )

    def in_callers_terms(extent: Any) -> Any:
        return tvm_ffi.structural_map(extent, (ir.Var, lambda var: extents.get(var, var)))

    types = [
        relax.TensorType([in_callers_terms(n.astype("int64")) for n in y.shape], y.dtype)
        for y in results
    ]
    target = builder.add_func(function, _identifier(name))
    call = builder.emit(relax.op.call_tir_with_grad(target, tensors, types, _RULE))
    outputs = parts(builder, call, range(len(forward.outputs)))
    return outputs[0] if isinstance(returned, te.Tensor) else tuple(outputs)


def parts(builder: relax.BlockBuilder, value: Any, wanted: Sequence[int]) -> list[Any]:
    """Some results of a call. Relax gives a lone result as it is, and several as a tuple."""
    if isinstance(value.ty, relax.TensorType):
        return [value for _ in wanted]
    return [builder.emit(relax.TupleGetItem(value, n)) for n in wanted]


def zeros(kind: relax.TensorType) -> Any:
    return relax.op.zeros(kind.shape, kind.dtype)


@tvm.register_global_func(private.RELAX_GRADIENT_PREFIX + _RULE)  # type: ignore[untyped-decorator]
def _gradients(result: Any, call: Any, head: Any, builder: relax.BlockBuilder) -> Any:
    forward, arguments = call.args[0], list(call.args[1])
    attributes = builder.get()[forward].attrs
    inputs, gradients = program_text.load(str(attributes[_BACKWARD]))
    saved = parts(builder, result, list(map(int, attributes[_SAVED])))
    seeded = float_positions(program_text.load(str(attributes[GRAPH]))[1])
    heads = parts(builder, head, seeded[: len(inputs) - len(arguments) - len(saved)])
    floats = float_positions(inputs[: len(arguments)])
    target = builder.add_func(_function(inputs, gradients), f"{forward.name_hint}_backward")
    types = [arguments[n].ty for n in floats]
    computed = builder.emit(relax.call_tir(target, [*arguments, *saved, *heads], types))
    found = dict(zip(floats, parts(builder, computed, range(len(floats))), strict=True))
    every = [found[n] if n in found else zeros(x.ty) for n, x in enumerate(arguments)]
    return builder.emit(relax.Tuple(every))


def _function(inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]) -> tirx.PrimFunc:
    text = program_text.dump(inputs, outputs)
    inputs, outputs = program_text.load(text)  # a copy, as no two functions may share a variable
    # TVM cannot cut a graph at a saved tensor, so this version computes it again.
    parameters = [
        x if isinstance(x.op, te.PlaceholderOp) else te.placeholder(x.shape, x.dtype, "saved")
        for x in inputs
    ]
    if any(isinstance(op, te.ScanOp) for op in producers_first(outputs)):
        outputs = _refusal(outputs)
    for output in outputs:
        parameters.append(topi.identity(output) if positions([output], parameters) else output)
    function = te.create_prim_func(parameters, "int64").without_attr("global_symbol")
    return function.with_attr({GRAPH: text, "op_pattern": _NEVER_FUSED})


def _refusal(outputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """Results like `outputs`, from code that only says that TVM cannot lower a scan."""
    message = ir.StringImm("this formula has a scan: pass the module through tuner.relax.link")
    body = tirx.AssertStmt(tirx.const(False), ir.StringImm("RuntimeError"), [message])
    shapes, dtypes = [list(y.shape) for y in outputs], [str(y.dtype) for y in outputs]
    return listed_outputs(te.extern(shapes, [], lambda *_: body, name="unlinked", dtype=dtypes))


def _placeholder(tensor: Any, name: str, extents: dict[Any, Any]) -> te.Tensor:
    """Each distinct symbolic extent becomes a variable, which `extents` maps back."""
    kind = tensor.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        raise TypeError(f"each Relax argument must be a tensor with a known shape, not {kind}")

    def extent_of(value: Any) -> Any:
        if isinstance(value, tirx.IntImm):
            return value.value
        for var, known in extents.items():
            if tvm_ffi.structural_equal(known, value):
                return var
        var = te.var(value.name if isinstance(value, ir.Var) else f"n{len(extents)}", "int64")
        extents[var] = value
        return var

    return te.placeholder(list(map(extent_of, kind.shape.values)), kind.dtype, name)


def _identifier(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else "formula"
