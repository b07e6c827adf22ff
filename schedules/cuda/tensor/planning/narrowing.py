"""A result that its readers all round to 16 bits is stored in 16 bits."""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import HALVES, Expr, Tensor, walk
from adjoint.ir.scan import axes_over
from adjoint.ir.stage import Flow
from schedules.cuda.tensor.chain import Chain
from schedules.nests.nest import Nest, Write


def with_narrow_results(flows: Sequence[Flow], outputs: Collection[Tensor]) -> list[Flow]:
    """The rounding becomes a map of its own, which the chain can take in."""
    uses: dict[Tensor, set[str | None]] = defaultdict(set)
    for flow in flows:
        exprs = flow.exprs if isinstance(flow, Nest) else ()
        bare = [e.value for e in exprs if e.op == "load"] if exprs else flow.inputs
        for tensor in bare:
            uses[tensor].add(None)
        for expr in walk(exprs):
            for read in (arg for arg in expr.args if arg.op == "load"):
                uses[read.value].add(expr.dtype if expr.op == "cast" else None)
    lone = (flow for flow in flows if isinstance(flow, Chain) and not flow.products)
    narrow = {
        tensor: replace(tensor, dtype=dtype)
        for chain in lone
        for tensor in chain.outputs
        for dtype in HALVES
        if uses[tensor] == {dtype} and tensor not in outputs
    }

    def rule(expr: Expr) -> Expr | None:
        match expr:
            case Expr("cast", (Expr("load") as read,)) if read.value in narrow:
                return narrow[read.value][read.args]
        return None

    result: list[Flow] = []
    for flow in flows:
        if isinstance(flow, Nest) and not narrow.keys().isdisjoint(flow.inputs):
            flow = flow.rewritten(functools.partial(build.transform, rule=rule))
        result += [flow, *(_rounding(t, narrow[t]) for t in flow.outputs if t in narrow)]
    return result


def _rounding(wide: Tensor, narrow: Tensor) -> Nest:
    axes = axes_over(wide.shape)
    write = Write((narrow,), axes, (build.cast(wide[axes], narrow.dtype),))
    return Nest(axes, (write,)).without_unit_axes()
