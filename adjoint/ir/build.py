"""Expression constructors. They simplify, but never in a way that IEEE arithmetic forbids."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from adjoint.ir import index
from adjoint.ir.expr import (
    FALSE,
    INDEX,
    TRUE,
    Expr,
    Operand,
    Tensor,
    const,
    dtype_range,
    is_float,
    node,
    numpy_dtype,
    walk,
)
from adjoint.ir.numeric import FUNCTIONS

_SAFE_TO_SUBTRACT = 2**61


def _pair(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    if not isinstance(a, Expr):
        a = const(a, b.dtype if isinstance(b, Expr) else INDEX)
    if not isinstance(b, Expr):
        b = const(b, a.dtype)
    if a.dtype != b.dtype:
        raise TypeError(f"cannot combine {a.dtype} with {b.dtype} in {a!r} and {b!r}")
    return a, b


def call(op: str, *args: Expr, dtype: str | None = None) -> Expr:
    """An intrinsic such as exp or pow; see `numeric.FUNCTIONS`."""
    dtype = dtype or ("bool" if op == "isnan" else args[0].dtype)
    if op in FUNCTIONS and all(arg.is_const for arg in args):
        with np.errstate(all="ignore"):
            operands = [numpy_dtype(arg.dtype).type(arg.value) for arg in args]
            return const(FUNCTIONS[op](*operands), dtype)
    return node(op, args, dtype)


def load(tensor: Tensor, indices: Sequence[Operand]) -> Expr:
    args = tuple(cast(i, INDEX) if isinstance(i, Expr) else const(i) for i in indices)
    if len(args) != len(tensor.shape):
        raise ValueError(f"{tensor.name} has {len(tensor.shape)} dimensions, not {len(args)}")
    return node("load", args, tensor.dtype, tensor)


def add(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    if a.dtype == INDEX:
        return index.combined(a, b, 1)
    if a.equals(0) or b.equals(0):
        return b if a.equals(0) else a
    if b.op == "neg":
        return sub(a, b.args[0])
    return sub(b, a.args[0]) if a.op == "neg" else call("add", a, b)


def sub(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    if a.dtype == INDEX:
        return index.combined(a, b, -1)
    if b.equals(0):
        return a
    if a.equals(0):
        return neg(b)
    return add(a, b.args[0]) if b.op == "neg" else call("sub", a, b)


def neg(a: Expr) -> Expr:
    if a.dtype == INDEX:
        return index.linear([(a, -1)])
    return a.args[0] if a.op == "neg" else call("neg", a)


def mul(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    if a.dtype == INDEX:
        return index.multiply(a, b)
    if a.is_const:
        a, b = b, a
    if b.equals(1) or b.equals(-1):
        return a if b.equals(1) else neg(a)
    # Signs move outwards, where a sum absorbs them and products that differ in sign are shared.
    if a.op == "neg":
        return neg(mul(a.args[0], b))
    return neg(mul(a, b.args[0])) if b.op == "neg" else call("mul", a, b)


def div(a: Operand, b: Operand) -> Expr:
    """Float division, or integer division that rounds towards zero."""
    a, b = _pair(a, b)
    if b.equals(1):
        return a
    if is_float(a.dtype):
        return neg(div(a.args[0], b)) if a.op == "neg" else call("div", a, b)
    return floordiv(a, b) if a.lo >= 0 and b.lo >= 0 else call("truncdiv", a, b)


def truncmod(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    if is_float(a.dtype):
        return call("fmod", a, b)
    return floormod(a, b) if a.lo >= 0 and b.lo >= 0 else call("truncmod", a, b)


def floordiv(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    if is_float(a.dtype):
        return call("floor", div(a, b))
    return index.floordiv(a, b) if a.dtype == INDEX else call("floordiv", a, b)


def floormod(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    if is_float(a.dtype):
        return a - floordiv(a, b) * b
    return index.floormod(a, b) if a.dtype == INDEX else call("floormod", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller operand; NaN if either is NaN."""
    a, b = _pair(a, b)
    if is_float(a.dtype):
        return b if a.equals(np.inf) else call("min", a, b)
    if le(a, b) is TRUE or le(b, a) is TRUE:
        return a if le(a, b) is TRUE else b
    return node("min", (a, b), a.dtype, None, (min(a.lo, b.lo), min(a.hi, b.hi)))


def maximum(a: Operand, b: Operand) -> Expr:
    """The larger operand; NaN if either is NaN."""
    a, b = _pair(a, b)
    if is_float(a.dtype):
        return b if a.equals(-np.inf) else call("max", a, b)
    if le(a, b) is TRUE or le(b, a) is TRUE:
        return b if le(a, b) is TRUE else a
    return node("max", (a, b), a.dtype, None, (max(a.lo, b.lo), max(a.hi, b.hi)))


def _compares_as_index(a: Expr, b: Expr) -> bool:
    return a.dtype == INDEX and max(-a.lo, a.hi, -b.lo, b.hi) < _SAFE_TO_SUBTRACT


def lt(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    if _compares_as_index(a, b):
        return index.nonneg(index.linear([(b, 1), (a, -1)], -1))
    if not is_float(a.dtype) and (a.hi < b.lo or a.lo >= b.hi):
        return const(a.hi < b.lo, "bool")
    return call("lt", a, b, dtype="bool")


def le(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    if _compares_as_index(a, b):
        return index.nonneg(b - a)
    return call("le", a, b, dtype="bool") if is_float(a.dtype) else negate(lt(b, a))


def eq(a: Operand, b: Operand) -> Expr:
    a, b = _pair(a, b)
    return index.iszero(a - b) if a.dtype == INDEX else call("eq", a, b, dtype="bool")


def vanishes(gate: Expr) -> Expr:
    """gate == 0, as the condition of a guard that only keeps 0 * NaN out of a gradient.

    It differs from `eq` in how it is differentiated. In TVM it is written likely(gate == 0).
    """
    return eq(gate, 0) if gate.is_const else node("vanishes", (gate,), "bool")


@functools.lru_cache(maxsize=4096)
def negate(condition: Expr) -> Expr:
    match condition:
        case Expr("const"):
            return FALSE if condition.value else TRUE
        case Expr("not", (inner,)):
            return inner
        case Expr("nonneg", (inner,)):
            return index.nonneg(-inner - 1)
        case Expr("or", options):
            return all_of(map(negate, options))
    return node("not", (condition,), "bool")


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if condition is TRUE:
        return ()
    return condition.args if condition.op == "and" else (condition,)


def all_of(conditions: Iterable[Expr]) -> Expr:
    """The conjunction. Order is kept: a later condition may load only where earlier ones hold."""
    kept: list[Expr] = []
    for condition in (part for whole in conditions for part in conjuncts(whole)):
        if condition is FALSE or any(_entails(fact, negate(condition)) for fact in kept):
            return FALSE
        if not any(_entails(fact, condition) for fact in kept):
            weaker = [] if condition.tensors else [f for f in kept if _entails(condition, f)]
            if weaker:
                kept[kept.index(weaker[0])] = condition
            else:
                kept.append(condition)
    if len(kept) < 2:
        return kept[0] if kept else TRUE
    return node("and", tuple(kept), "bool")


def any_of(conditions: Iterable[Expr]) -> Expr:
    options = (part for c in conditions for part in (c.args if c.op == "or" else (c,)))
    kept = tuple(dict.fromkeys(option for option in options if option is not FALSE))
    if TRUE in kept:
        return TRUE
    if len(kept) < 2:
        return kept[0] if kept else FALSE
    return node("or", kept, "bool")


@functools.lru_cache(maxsize=4096)
def _entails(fact: Expr, condition: Expr) -> bool:
    if fact is condition or condition is TRUE:
        return True
    if fact.op != "nonneg" or condition.op != "nonneg" or not fact.vars & condition.vars:
        return False
    return (condition.args[0] - fact.args[0]).lo >= 0


def implies(facts: Expr, condition: Expr) -> bool:
    """Whether `condition` provably holds wherever `facts` does."""
    known = conjuncts(facts)
    return all(any(_entails(fact, part) for fact in known) for part in conjuncts(condition))


@functools.lru_cache(maxsize=4096)
def in_bounds(read: Expr) -> Expr:
    """The condition under which a load stays inside its tensor."""
    dims = zip(read.args, read.value.shape, strict=True)
    return all_of(bound for i, extent in dims for bound in (le(0, i), lt(i, extent)))


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    a, b = _pair(then, otherwise)
    if condition.is_const or a is b:
        return b if condition is FALSE else a
    if b is FALSE or a is TRUE:
        return condition & a if b is FALSE else condition | b
    if a is FALSE or b is TRUE:
        return ~condition & b if a is FALSE else ~condition | a
    if condition.op == "not":
        return select(condition.args[0], b, a)
    if a.op == "select" and a.args[2] is b:
        return select(condition & a.args[0], a.args[1], b)
    if a.op == "select" and a.args[0] is condition:
        return select(condition, a.args[1], b)
    if b.op == "select" and b.args[0] is condition:
        return select(condition, a, b.args[2])
    return node("select", (condition, a, b), a.dtype, None, (min(a.lo, b.lo), max(a.hi, b.hi)))


def cast(a: Expr, dtype: str) -> Expr:
    if a.dtype == dtype:
        return a
    if a.is_const and (is_float(dtype) or np.isfinite(a.value)):
        return const(a.value, dtype)
    if dtype == "bool":
        return negate(eq(a, 0))
    if a.op == "cast" and _is_exact(a.args[0], a.dtype):
        return cast(a.args[0], dtype)
    exact = not is_float(a.dtype) and not is_float(dtype)
    return node("cast", (a,), dtype, None, (a.lo, a.hi) if exact else None)


def _is_exact(a: Expr, dtype: str) -> bool:
    if is_float(a.dtype) or is_float(dtype):
        wider = numpy_dtype(dtype).itemsize > numpy_dtype(a.dtype).itemsize
        return is_float(a.dtype) and is_float(dtype) and wider
    lo, hi = dtype_range(dtype)
    return lo <= a.lo and a.hi <= hi


CONSTRUCTORS: dict[str, Callable[..., Expr]] = {
    "add": add,
    "sub": sub,
    "neg": neg,
    "mul": mul,
    "div": div,
    "truncdiv": div,
    "truncmod": truncmod,
    "floordiv": floordiv,
    "floormod": floormod,
    "min": minimum,
    "max": maximum,
    "lt": lt,
    "le": le,
    "eq": eq,
    "nonneg": lambda a: le(0, a),
    "iszero": index.iszero,
    "vanishes": vanishes,
    "not": negate,
    "and": lambda *args: all_of(args),
    "or": lambda *args: any_of(args),
    "select": select,
}


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """`expr` with other operands, simplified again."""
    if tuple(args) == expr.args:  # by identity
        return expr
    match expr.op:
        case "linear":
            return index.linear(zip(args, expr.value[0], strict=True), expr.value[1])
        case "load":
            return node("load", tuple(args), expr.dtype, expr.value)
        case "cast":
            return cast(args[0], expr.dtype)
        case "foreign":
            return node("foreign", tuple(args), expr.dtype, expr.value)
        case op if op in CONSTRUCTORS:
            return CONSTRUCTORS[op](*args)
    return call(expr.op, *args, dtype=expr.dtype)


def transform(roots: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Rewrites bottom-up. `rule` sees each rebuilt node and returns None to keep it."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots):
        rebuilt = rebuild(expr, [done[arg] for arg in expr.args])
        replaced = rule(rebuilt)
        done[expr] = rebuilt if replaced is None else replaced
    return [done[root] for root in roots]


def substitute_all(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Replaces variables, or any other nodes, all at once."""
    done = dict(replacements)
    variables = frozenset(replacements) if all(e.op == "var" for e in replacements) else None
    stack = list(roots)
    while stack:
        expr = stack[-1]
        if expr in done:
            stack.pop()
        elif variables is not None and variables.isdisjoint(expr.vars):
            done[stack.pop()] = expr
        elif pending := [arg for arg in expr.args if arg not in done]:
            stack += pending
        else:
            done[stack.pop()] = rebuild(expr, [done[arg] for arg in expr.args])
    return [done[root] for root in roots]


def substitute(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return substitute_all([expr], replacements)[0]


def redirect(roots: Sequence[Expr], names: Mapping[Tensor, Tensor]) -> list[Expr]:
    """`roots` reading other tensors at the same indices."""

    def rule(expr: Expr) -> Expr | None:
        return (
            load(names[expr.value], expr.args)
            if expr.op == "load" and expr.value in names
            else None
        )

    return transform(roots, rule)
