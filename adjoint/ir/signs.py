"""The sign that an expression has whatever its operands are."""

import functools

from adjoint.ir.expr import Expr


@functools.lru_cache(maxsize=4096)
def sign_of(expr: Expr, depth: int = 12) -> int:
    """1 if it is never below zero, -1 if never above, and else 0. It may still be NaN."""
    match expr if depth else None:
        case Expr("const"):
            return -1 if expr.value < 0 else 1
        case Expr("fabs" | "sqrt" | "exp" | "exp2" | "sigmoid" | "cosh" | "hypot"):
            return 1
        case Expr("mul", (a, b)) if a is b:
            return 1
        case Expr("neg", (a,)):
            return -sign_of(a, depth - 1)
        case Expr("mul", (a, b)):
            return sign_of(a, depth - 1) * sign_of(b, depth - 1)
        case Expr("div", (a, b)) if b.is_const and b.value:  # else the sign of a zero would count
            return sign_of(a, depth - 1) * sign_of(b)
        case Expr("add" | "sub" as op, (a, b)):
            left, right = sign_of(a, depth - 1), sign_of(b, depth - 1) * (1 if op == "add" else -1)
            return left if left == right else 0
    return 0
