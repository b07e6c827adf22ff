"""The passes over masks, in order."""

import enum
from dataclasses import replace
from typing import NamedTuple

from adjoint.ir.expr import Tensor
from adjoint.ir.stage import Nodes, equations_in
from schedules.frontend.program import Program
from schedules.fusion.cleanup import prepared, prune
from schedules.fusion.masks.demand import only_what_is_read
from schedules.fusion.masks.forms import candidates_in, plain_masks
from schedules.fusion.masks.sorted_ids import SortedIds
from schedules.fusion.masks.vanishing import Vanishing
from schedules.nests.masks import masks_in
from schedules.work import Sizes


class Reach(enum.Enum):
    """The stages that are given the masks of others."""

    NONE, REDUCTIONS, ALL = range(3)


class Masked(NamedTuple):
    """The results of `program` are right, unless `check` then sets its one output."""

    program: Program
    check: Program | None = None


def spread_masks(program: Program, sizes: Sizes, reach: Reach, speculates: bool) -> Masked:
    ids, graph = SortedIds(), plain_masks(prepared(program))
    graph = ids.applied_to(graph) if speculates and not program.states else graph
    if not any(masks_in(s.where) or candidates_in(s.values) for s in equations_in(graph)):
        return Masked(program)
    if reach is Reach.NONE:
        return Masked(replace(program, stages=tuple(graph)))
    fixed = _in_cycles(graph)
    vanishing = Vanishing(sizes, speculates, fixed)
    vanishing.assumptions += ids.assumptions
    graph, check, outputs = vanishing.applied_to(graph), None, program.outputs
    if vanishing.assumptions:
        stages = vanishing.checking(failed := Tensor("failed", (), "int32"))
        own = {tensor for stage in stages for tensor in stage.outputs}
        read = tuple(dict.fromkeys(t for stage in stages for t in stage.inputs if t not in own))
        check = replace(program, inputs=read, outputs=(failed,), stages=tuple(stages), states={})
        outputs += tuple(t for t in read if t not in program.inputs + program.outputs)
    graph = prune(graph, {*outputs, *program.states})
    graph = only_what_is_read(graph, {*outputs, *fixed}) if reach is Reach.ALL else graph
    return Masked(replace(program, outputs=outputs, stages=tuple(graph)), check)


def _in_cycles(graph: Nodes) -> set[Tensor]:
    """What is computed between the first read of a scan's state and the state itself."""
    awaited, pending = set[Tensor](), {tensor for node in graph for tensor in node.outputs}
    inside = set[Tensor]()
    for node in graph:
        awaited |= pending.intersection(node.inputs)
        inside.update(node.outputs if awaited else ())
        pending.difference_update(node.outputs)
        awaited.difference_update(node.outputs)
    return inside
