"""The passes from a program to groups of nests, in order, under the fusion knobs."""

from collections.abc import Collection

from adjoint.ir.expr import Tensor
from adjoint.ir.stage import (
    Flow,
    Nodes,
    Stage,
    expanded,
    map_of,
    mapped,
)
from schedules.frontend.program import Program
from schedules.fusion import precision, recompute, simplify
from schedules.fusion.axes import split_divided
from schedules.fusion.cleanup import deduplicate, fold_copies, prune
from schedules.fusion.dilation import skip_gaps
from schedules.fusion.factoring import factor_sums
from schedules.fusion.greedy import each
from schedules.fusion.groups import Group, group_nests
from schedules.fusion.layouts import fold_rearrangements
from schedules.fusion.scatter import solve_one_hot
from schedules.fusion.siblings import merge_siblings
from schedules.fusion.stacking import stack_scatters
from schedules.nests.nest import Nest
from schedules.task import Config
from schedules.work import Sizes

KNOBS: dict[str, tuple[object, ...]] = {
    "recompute": (8, 1, 100),  # operations an element that may be repeated to save storing it
    "siblings": ("crossed", "aligned", "apart"),
    "groups": (True, False),
}
"""Each knob's choices, the default first."""

_CACHED_BYTES = 2**18


def fuse(program: Program, knobs: Config, sizes: Sizes, workers: int) -> list[Flow]:
    graph = recompute.share(_prepared(program), sizes, _largest_scratch(program, sizes))
    groups = _fused(graph, program, knobs, sizes, workers, forced=())
    # A map far larger than the arguments is recomputed, however costly, if it would reach memory.
    maps = {node.outputs[0] for node in graph if map_of(node)}
    huge = {tensor for tensor in maps if sizes.bytes(tensor) > _largest_scratch(program, sizes)}
    forced: set[Tensor] = set()
    while stored := huge.intersection(t for group in groups for t in group.inputs) - forced:
        forced |= stored
        groups = _fused(graph, program, knobs, sizes, workers, forced)
    return groups


def _largest_scratch(program: Program, sizes: Sizes) -> int:
    return max(2 * sum(map(sizes.bytes, program.inputs + program.outputs)), _CACHED_BYTES)


def _prepared(program: Program) -> Nodes:
    graph = mapped(prune(program.stages, program.outputs), simplify.define_divisions)
    graph = mapped(expanded(graph, precision.widen), simplify.tidy)
    graph = fold_copies(deduplicate(graph, program.outputs), program.outputs)
    return mapped(graph, simplify.unroll_short)


def _fused(
    graph: Nodes,
    program: Program,
    knobs: Config,
    sizes: Sizes,
    workers: int,
    forced: Collection[Tensor],
) -> list[Flow]:
    outputs = frozenset(program.outputs)
    graph = recompute.inline(graph, outputs, sizes, knobs["recompute"], forced)
    graph = mapped(mapped(graph, simplify.tidy), skip_gaps)
    graph = factor_sums(stack_scatters(graph, outputs, sizes), sizes)
    largest = _largest_scratch(program, sizes)
    graph = expanded(graph, lambda stage: recompute.outline(stage, sizes, largest))
    graph = fold_copies(deduplicate(graph, outputs), outputs)
    nests = each(graph, Stage, lambda stage: [split_divided(solve_one_hot(Nest.of(stage), sizes))])
    nests = fold_rearrangements(nests, outputs)
    if knobs["siblings"] != "apart":
        nests = merge_siblings(nests, outputs, sizes, crossed=knobs["siblings"] == "crossed")
    groups = each(nests, Nest, lambda nest: [Group.of(nest)])
    return group_nests(groups, sizes, workers) if knobs["groups"] else groups
