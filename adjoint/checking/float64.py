"""Rewrites a graph in float64, for finite differences that rounding does not drown."""

from dataclasses import replace

from adjoint.graph import Graph
from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, is_float, walk
from adjoint.ir.precision import TIED_TO_A_TYPE, retyped
from adjoint.ir.stage import Node, Stage

_DOUBLE = "float64"


def can_widen(node: Node) -> bool:
    stage = node.equation
    return stage is not None and all(e.op not in TIED_TO_A_TYPE for e in walk(stage.exprs))


def widened(tensor: Tensor) -> Tensor:
    return replace(tensor, dtype=_DOUBLE if is_float(tensor.dtype) else tensor.dtype)


def add_widened(graph: Graph, stage: Stage, images: dict[Tensor, Tensor]) -> None:
    """Adds `stage` in float64. `images` maps the tensors that it reads, and gains its outputs."""

    def leaf(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op == "load":
            return images[expr.value][tuple(args)]
        return build.cast(args[0], _DOUBLE if is_float(expr.dtype) else expr.dtype)

    wide = retyped(stage, dict.fromkeys(("float16", "bfloat16", "float32"), _DOUBLE), leaf)
    graph.add_like(replace(wide, outputs=tuple(map(widened, stage.outputs))), stage, images)
