"""Finds the stages that must run step by step: those between a state and its own next row.

Whatever does not depend on a state, or does not feed one, stays outside.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, axis, const
from adjoint.ir.stage import Flow, Node, Stage, equations_in
from schedules.fusion.greedy import in_order
from schedules.fusion.scans.loop import Member, TimeLoop
from schedules.fusion.simplify import tidy
from schedules.nests.nest import Nest

States = Mapping[Tensor, int]
"""Each state, and the number of its initial rows."""


def cycle_of(state: Tensor, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that both depend on `state` and feed it, in their order."""
    later = _reached(state, ((node.inputs, node.outputs) for node in nodes))
    earlier = _reached(state, ((node.outputs, node.inputs) for node in nodes))
    return [n for n in nodes if later.intersection(n.inputs) and earlier.intersection(n.outputs)]


def _reached(
    start: Tensor, edges: Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]
) -> set[Tensor]:
    following: dict[Tensor, list[Tensor]] = {}
    for sources, targets in edges:
        for source in sources:
            following.setdefault(source, []).extend(targets)
    reached, pending = set(), [start]
    while pending:
        if (tensor := pending.pop()) not in reached:
            reached.add(tensor)
            pending += following.get(tensor, ())
    return reached


def close_cycles(
    nodes: Sequence[Node], states: States, nest_of: Callable[[Nest], Nest]
) -> list[Flow]:
    """A `TimeLoop` in place of each cycle. `nest_of` improves a nest without its time axis."""
    flows: list[Flow] = list(nodes)
    for number, state in enumerate(states):
        if any(state in node.outputs for node in flows if not isinstance(node, TimeLoop)):
            stages = list(equations_in(cycle_of(state, nodes)))
            if stages:
                loop = _loop(stages, states, number, nest_of)
                flows = [loop if f is stages[-1] else f for f in flows if f not in stages[:-1]]
    return in_order(flows) if states else flows


def _loop(
    stages: Sequence[Stage], states: States, number: int, nest_of: Callable[[Nest], Nest]
) -> TimeLoop:
    own = [stage for stage in stages if stage.outputs[0] in states]
    firsts, members = [], []
    for stage in own:
        first, length = states[stage.outputs[0]], stage.axes[0].extent
        firsts += [_rows_of(stage, const(0), const(first))] * (first > 0)
        members.append(_rows_of(stage, const(first), length - first))
    for stage in reversed([stage for stage in stages if stage not in own]):
        members.insert(0, _as_late_as_possible(stage, members))

    def improved(member: Member) -> Member:
        nest = nest_of(replace(member.nest, axes=member.nest.axes[1:]))
        return replace(member, nest=replace(nest, axes=(member.row, *nest.axes)))

    carried = frozenset(stage.outputs[0] for stage in own)
    return TimeLoop((*firsts, *map(improved, members)), carried, number)


def _rows_of(stage: Stage, start: Expr, count: Expr) -> Member:
    """Some rows of a state. In each part, the choice between `init` and `update` folds away."""
    row = axis("row", count)
    position = start if count.equals(1) else start + row
    part = stage.rewritten(lambda exprs: build.substitute_all(exprs, {stage.axes[0]: position}))
    nest = Nest.of(tidy(part))
    return Member.of(nest.substituted({stage.axes[0]: position}, [row, *nest.axes[1:]]), row, start)


def _as_late_as_possible(stage: Stage, readers: Sequence[Member]) -> Member:
    """Each row is computed in the first step that reads it."""
    places = [
        (dim, reader.step - position)
        for reader in readers
        for read in reader.nest.reads
        if read.value in stage.outputs
        for dim, position in enumerate(read.args)
        if reader.row in position.vars
    ]
    (dim,) = {dim for dim, _ in places}
    return Member.of(Nest.of(stage), stage.axes[dim], const(min(start.lo for _, start in places)))
