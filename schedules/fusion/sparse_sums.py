"""A sum that is zero but at a few positions read from data need not be stored to be used.

d[i, j] = sum(g[i, r] for r where at[i, r] == j)
e[j] = sum(0 if d[i, j] == 0 else d[i, j] * x[i] for i)
->  e[j] = sum(0 if g[i, r] == 0 else g[i, r] * x[i] for i, r where at[i, r] == j)
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, axis, is_float, walk
from adjoint.ir.stage import Nodes, Stage
from schedules.fusion.simplify import tidy
from schedules.work import Sizes

_LEAST_SHRINKAGE = 8


def sink_sparse_sums(graph: Nodes, outputs: Collection[Tensor], sizes: Sizes) -> Nodes:
    nodes, readers = dict(enumerate(graph)), defaultdict(set)
    for n, node in nodes.items():
        for tensor in node.inputs:
            readers[tensor].add(n)
    for n in range(len(graph)):
        stage, (tensor, *_) = nodes[n].equation, nodes[n].outputs
        if not stage or tensor in outputs or not _is_sparse(stage, sizes):
            continue
        users = {m: nodes[m].equation for m in readers[tensor]}
        merged = {m: user and m > n and _absorbed(user, stage) for m, user in users.items()}
        if all(merged.values()):
            nodes |= {m: user for m, user in merged.items() if isinstance(user, Stage)}
            del nodes[n]
    return list(nodes.values())


def _is_sum(stage: Stage) -> bool:
    return stage.reducer is not None and stage.reducer.kind == "sum"


def _is_sparse(stage: Stage, sizes: Sizes) -> bool:
    tests = [c.args[0] for c in build.conjuncts(stage.where) if c.op == "iszero" and c.tensors]
    picked = [a for a in stage.axes if any(index.coefficient(t, a) in (1, -1) for t in tests)]
    few = _LEAST_SHRINKAGE * sizes.points(stage.reduce_axes) <= sizes.points(picked)
    return few and _is_sum(stage) and is_float(stage.outputs[0].dtype)


def _absorbed(user: Stage, sparse: Stage) -> Stage | None:
    reads = [read for read in user.reads if read.value is sparse.outputs[0]]
    if len(reads) > 1 or (user.reducer and not _is_sum(user)) or reads[0] in walk([user.where]):
        return None
    if user.outputs[0].dtype != reads[0].dtype or not _scales(user.values[0], reads[0]):
        return None
    taken = len(user.reduce_axes)
    terms = tuple(axis(f"k{taken + n}'", k.extent) for n, k in enumerate(sparse.reduce_axes))
    point = dict(zip(sparse.axes + sparse.reduce_axes, reads[0].args + terms, strict=True))
    where, term = build.substitute_all(sparse.exprs, point)
    summed = replace(user, reduce_axes=user.reduce_axes + terms, reducer=sparse.reducer)
    value = build.substitute(user.values[0], {reads[0]: term})
    return tidy(
        replace(summed, values=(value,), where=user.where & build.in_bounds(reads[0]) & where)
    )


def _scales(value: Expr, read: Expr) -> bool:
    """Whether `value` is linear in `read`, and exactly zero where that is."""
    exact: dict[Expr, bool] = {read: True}  # for what is linear; False if 0 * inf may spoil it
    for expr in walk([value]):
        free = [read.value not in arg.tensors for arg in expr.args]
        match expr:
            case Expr("const") if expr.value == 0:
                exact[expr] = True
            case Expr("select", (Expr("eq", (gate, zero)), nothing, product)) if not free[0]:
                if zero is nothing and zero.equals(0) and exact.get(gate) and product in exact:
                    exact[expr] = True
            case Expr("select", (_, *parts)) | Expr("neg" | "add" | "sub", parts):
                if all(part in exact for part in parts) and (expr.op != "select" or free[0]):
                    exact[expr] = all(exact[part] for part in parts)
            case Expr("mul" | "div", (a, b)):
                a, b = (b, a) if free[0] and expr.op == "mul" else (a, b)
                if a in exact and read.value not in b.tensors:
                    exact[expr] = exact[a] and b.is_const and 0 < abs(b.value) < math.inf
    return exact.get(value, False)
