"""Names repeated subexpressions. TVM walks an expression as a tree, however much is shared."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from adjoint.ir import build
from adjoint.ir.expr import INDEX, TRUE, Expr, is_float, node, scalar, walk

_LARGEST_PLAIN_TREE = 1000
_INTEGER_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")


def repeated(roots: Sequence[Expr]) -> list[Expr]:
    """The operations that are used more than once under `roots`, operands first."""
    nodes = walk(roots)
    uses = Counter(itertools.chain(roots, *(expr.args for expr in nodes)))
    return [expr for expr in nodes if uses[expr] > 1 and expr.args]


def with_lets(root: Expr) -> Expr:
    """`root` with let(variable, value, body) nodes, if it would be too large as a tree."""
    return _bind(root, frozenset(), itertools.count())


def _bind(root: Expr, safe_reads: frozenset[Expr], numbers: Iterator[int]) -> Expr:
    nodes, tree_size = walk([root]), dict[Expr, int]()
    for expr in nodes:
        tree_size[expr] = 1 + sum(tree_size[arg] for arg in expr.args)
    if tree_size[root] <= max(_LARGEST_PLAIN_TREE, 4 * len(nodes)):
        return root

    # A value moves out of its branch only if computing it cannot fault.
    eager = _always_evaluated(root)
    safe_reads |= {expr for expr in eager if expr.op == "load"}
    movable: dict[Expr, bool] = {}
    for expr in nodes:
        harmless = expr in safe_reads or _cannot_fault(expr)
        movable[expr] = expr in eager or (harmless and all(movable[arg] for arg in expr.args))

    # Guards and their gates stay in place, so that they can be recognised again.
    shared = {e for e in repeated([root]) if movable[e] and e.dtype != INDEX and e.op != "vanishes"}
    bindings, named = [], dict[Expr, Expr]()
    for expr in nodes:
        args = [named[arg] for arg in expr.args]
        if expr.op == "select" and expr in eager:
            args[1:] = (_bind(branch, safe_reads, numbers) for branch in args[1:])
        named[expr] = node(expr.op, tuple(args), expr.dtype, expr.value, (expr.lo, expr.hi))
        if expr in shared and expr.op != "load":
            bindings.append((scalar(f"v{next(numbers)}", expr.dtype), named[expr]))
            named[expr] = bindings[-1][0]
    body = named[root]
    for variable, value in reversed(bindings):
        body = node("let", (variable, value, body), body.dtype)
    return body


def _always_evaluated(root: Expr) -> set[Expr]:
    found, stack = set(), [root]
    while stack:
        if (expr := stack.pop()) not in found:
            found.add(expr)
            stack += expr.args[:1] if expr.op in ("select", "and", "or") else expr.args
    return found


def _cannot_fault(expr: Expr) -> bool:
    if expr.op == "load":
        return build.in_bounds(expr) is TRUE
    if expr.op in _INTEGER_DIVISIONS and not is_float(expr.dtype):
        return expr.args[1].lo > 0
    return expr.op != "foreign"
