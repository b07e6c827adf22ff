"""Half precision is a storage format: arithmetic and accumulation run in float32."""

from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import HALVES, Expr, Tensor, walk
from adjoint.ir.precision import retyped
from adjoint.ir.stage import Stage


def widen(stage: Stage) -> list[Stage]:
    if not any(expr.dtype in HALVES for expr in walk(stage.exprs)):
        return [stage]
    wide = retyped(stage, dict.fromkeys(HALVES, "float32"), build.rebuild)  # a cast still rounds
    if stage.reducer is None:
        return [replace(wide, values=(_rounded(wide.values[0], stage.outputs[0].dtype),))]
    states = tuple(
        Tensor(f"{t.name}_wide", t.shape, "float32") if t.dtype in HALVES else t
        for t in stage.outputs
    )
    stages = [replace(wide, outputs=states)]
    return stages + [
        Stage((tensor,), stage.axes, (build.cast(state[stage.axes], tensor.dtype),))
        for tensor, state in zip(stage.outputs, states, strict=True)
        if state is not tensor
    ]


def _rounded(value: Expr, dtype: str) -> Expr:
    """Rounds each branch apart, so that a padded copy stays one."""
    match value:
        case Expr("select", (condition, a, b)) if b.is_const:
            return build.select(condition, build.cast(a, dtype), build.cast(b, dtype))
    return build.cast(value, dtype)
