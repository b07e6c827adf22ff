"""Recompute or store: which elementwise values get a tensor of their own."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, is_float, loads, walk
from adjoint.ir.stage import Nodes, Stage, map_of
from schedules.fusion.dilation import gaps_in, is_dilation
from schedules.fusion.simplify import is_one_hot, tidy
from schedules.nests.masks import live_points, masks_of
from schedules.nests.operands import padded_read
from schedules.work import POLYNOMIAL, Sizes, arithmetic, op_cost

LARGEST_BODY = 300
"""Nodes in one fused body; beyond it, compile time grows and registers spill."""

_COSTLY = 8.0
_MOST_FORCED_REPEATS = 16
_WORTH_OUTLINING = 16


def inline(
    graph: Nodes,
    outputs: Collection[Tensor],
    sizes: Sizes,
    budget: float,
    forced: Collection[Tensor],
) -> Nodes:
    """Substitutes a map into its readers if that repeats at most `budget` operations an element.

    Readers go first, so that each decision sees how often the value is finally needed.
    """
    stages = dict(enumerate(graph))
    readers: dict[Tensor, set[int]] = defaultdict(set)
    for n, node in reversed(list(stages.items())):
        tensor = node.outputs[0]
        users = {m: user for m in readers[tensor] if (user := stages[m].equation)}
        holders = {n}
        if users and (stage := map_of(node)):
            kept = tensor in outputs or len(users) < len(readers[tensor])
            repeats = _evaluations(stage, users.values(), sizes) - (not kept)
            cheap = repeats * _body_cost(stage) <= (0 if kept else budget) or _is_sparse(stage)
            cheap = cheap or _is_stepped_over(stage, users.values())
            fits = all(len(walk(stage.exprs + u.exprs)) <= LARGEST_BODY for u in users.values())
            if fits and (cheap or (tensor in forced and repeats <= _MOST_FORCED_REPEATS)):
                stages.update({m: _substituted(user, stage) for m, user in users.items()})
                holders = set(users) | ({n} if kept else set())
                if not kept:
                    del stages[n]
        for source in node.inputs:
            readers[source] |= holders
    return list(stages.values())


def _evaluations(stage: Stage, users: Collection[Stage], sizes: Sizes) -> float:
    """How often each element is read, on average."""
    evaluations = sum(
        _points(user, sizes) for user in users for read in user.reads if read.value in stage.outputs
    )
    return evaluations / max(_points(stage, sizes), 1)


def _points(stage: Stage, sizes: Sizes) -> float:
    return live_points(stage.axes + stage.reduce_axes, masks_of(stage), sizes)


def _is_sparse(stage: Stage) -> bool:
    """Whether it is zero but at positions read from data, which a sum can go straight to."""
    match stage.values[0]:
        case Expr("select", (condition, _, otherwise)):
            return otherwise.equals(0) and is_one_hot(condition)
    return False


def _is_stepped_over(stage: Stage, users: Collection[Stage]) -> bool:
    """Whether it is a dilation, all of whose readers would skip its zeros."""
    merged = (tidy(_substituted(user, stage)) for user in users)
    return is_dilation(stage) and all(map(gaps_in, merged))


def _body_cost(stage: Stage) -> float:
    """A rearranged or padded copy costs nothing: each kernel packs its operands as it likes."""
    padded = padded_read(stage.values[0])
    value = stage.values[0] if padded is None else padded
    return arithmetic([value]) + max(len(stage.reads) - 1, 0)


def _substituted(user: Stage, producer: Stage) -> Stage:
    def rule(expr: Expr) -> Expr | None:
        if expr.op != "load" or expr.value is not producer.outputs[0]:
            return None
        value = build.substitute(
            producer.values[0], dict(zip(producer.axes, expr.args, strict=True))
        )
        # An index from data that is out of range must still read zero.
        checked = build.in_bounds(value) if value.op == "load" else TRUE
        bounds = build.conjuncts(build.in_bounds(expr))
        unchecked = (b for b in bounds if b.tensors and not build.implies(checked, b))
        return build.select(build.all_of(unchecked), value, 0)

    return user.rewritten(lambda exprs: build.transform(exprs, rule))


def share(graph: Nodes, sizes: Sizes, largest_bytes: int) -> Nodes:
    """Gives a stage of its own to a costly function that several stages apply to the same values.

    The exp of a log-sum-exp is one: its gradient needs it again. `inline` may yet undo this.
    """
    found: list[dict[Expr, Stage]] = []
    for stage in (node.equation for node in graph):
        calls = walk(stage.values) if stage and stage.where is TRUE and not masks_of(stage) else []
        found.append(
            {e: stored(e, "shared")[0] for e in calls if op_cost(e) >= POLYNOMIAL and e.tensors}
        )
    uses = Counter(value for parts in found for value in {part.values for part in parts.values()})
    made: dict[tuple[Expr, ...], Stage] = {}
    shared: Nodes = []
    for node, parts in zip(graph, found, strict=True):
        reads = {}
        for expr, part in parts.items():
            if uses[part.values] > 1 and sizes.bytes(part.outputs[0]) <= largest_bytes:
                if part.values not in made:
                    shared.append(made.setdefault(part.values, part))
                reads[expr] = made[part.values].outputs[0][tuple(axes_as_read(expr))]
        if reads and (stage := node.equation):
            node = stage.rewritten(functools.partial(build.substitute_all, replacements=reads))
        shared.append(node)
    return shared


def stored(expr: Expr, name: str, outermost: Expr | None = None) -> tuple[Stage, tuple[Expr, ...]]:
    """A stage that computes `expr`, and the indices at which its tensor stands in for it."""
    used = tuple(sorted(axes_as_read(expr), key=lambda a: a is not outermost))
    fresh = tuple(axis(f"i{n}", a.extent) for n, a in enumerate(used))
    tensor = Tensor(name, tuple(a.extent for a in used), expr.dtype)
    value = build.substitute(expr, dict(zip(used, fresh, strict=True)))
    return Stage((tensor,), fresh, (value,)), used


def outline(stage: Stage, sizes: Sizes, largest_bytes: int) -> list[Stage]:
    """Stores a costly subexpression that ignores some of the axes, such as a row's rsqrt."""
    if is_one_hot(stage.where):
        return [stage]
    points = _points(stage, sizes)
    hoisted: dict[Expr, Stage] = {}
    pending, seen = list(stage.values), set()
    while pending:
        expr = pending.pop()
        if expr in seen or not expr.tensors or expr.op == "load":
            continue
        seen.add(expr)
        used = axes_as_read(expr)
        reused = points >= _WORTH_OUTLINING * sizes.points(used)
        fits = 4 * sizes.points(used) <= largest_bytes
        if reused and fits and used and is_float(expr.dtype) and is_costly(expr):
            hoisted[expr] = stored(expr, f"{stage.outputs[0].name}_part{len(hoisted)}")[0]
        else:
            pending += expr.args
    if not hoisted:
        return [stage]
    reads = {expr: part.outputs[0][tuple(axes_as_read(expr))] for expr, part in hoisted.items()}
    parts = [piece for part in hoisted.values() for piece in outline(part, sizes, largest_bytes)]
    return [*parts, stage.rewritten(lambda exprs: build.substitute_all(exprs, reads))]


def axes_as_read(expr: Expr) -> list[Expr]:
    """In the order of the dimensions they index, so that equal values get equal tensors."""
    widest_first = sorted(loads([expr]), key=lambda read: -len(read.vars))
    return [part for part in walk([*widest_first, expr]) if part.is_axis]


def is_costly(expr: Expr) -> bool:
    return any(op_cost(part) >= _COSTLY for part in walk([expr]))
