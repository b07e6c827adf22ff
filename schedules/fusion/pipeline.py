"""The passes from a program to groups of nests, in order, under the fusion knobs."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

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
from schedules.fusion import recompute, simplify
from schedules.fusion.axes import split_divided, walk_forwards
from schedules.fusion.cleanup import deduplicate, fold_copies, prepared
from schedules.fusion.dilation import skip_gaps
from schedules.fusion.factoring import factor_sums
from schedules.fusion.greedy import each
from schedules.fusion.groups import Group, group_nests
from schedules.fusion.layouts import fold_rearrangements
from schedules.fusion.masks.demand import without_repeated_masks
from schedules.fusion.masks.patches import masked_nest
from schedules.fusion.routing import route_rows
from schedules.fusion.scans.checkpoints import add_checkpoints
from schedules.fusion.scans.chunks import cut_into_chunks
from schedules.fusion.scans.consumers import Breadth, absorb_consumers
from schedules.fusion.scans.cycles import close_cycles
from schedules.fusion.scans.loop import TimeLoop
from schedules.fusion.scans.sweep import finished, merge_members
from schedules.fusion.scatter import solve_one_hot
from schedules.fusion.siblings import merge_siblings
from schedules.fusion.slabs import cut_into_slabs
from schedules.fusion.sparse_sums import sink_sparse_sums
from schedules.fusion.stacking import stack_scatters
from schedules.fusion.stencils import outline_shifted
from schedules.nests.nest import Nest
from schedules.task import Config
from schedules.work import Sizes

KNOBS: dict[str, tuple[object, ...]] = {
    "recompute": (8, 1, 100),  # operations an element that may be repeated to save storing it
    "siblings": ("crossed", "aligned", "apart"),
    "groups": (True, False),
}
"""Each knob's choices, the default first."""

SCAN_KNOBS: dict[str, tuple[object, ...]] = {
    "checkpoints": ("auto", "none", 8, 32, 128),  # the steps between them
    "chunks": (True, False),
}

_CACHED_BYTES = 2**18
_HUGE_BYTES = 2**24


def knobs_of(program: Program) -> dict[str, tuple[Any, ...]]:
    return KNOBS | (SCAN_KNOBS if program.states else {})


class OwnPasses:
    """A target's chance to take parts of a program for kernels of its own."""

    slab_bytes: int | None = None
    """If given, a larger reduction is computed in slabs, unless the arguments are as large."""

    def wants_masks(self) -> bool:
        """Whether such kernels would skip the tiles that a mask rules out."""
        return False

    def takes(self, nest: Nest) -> bool:
        """Whether such a kernel computes this nest as it is, masks and all."""
        return False

    def on_stages(self, graph: Nodes, outputs: Collection[Tensor]) -> Nodes:
        """Before any map is inlined."""
        return graph

    def on_nests(self, flows: Sequence[Flow], outputs: Collection[Tensor]) -> Sequence[Flow]:
        """Before any nests are merged."""
        return flows


class Appetite(NamedTuple):
    """What a target wants of its groups."""

    workers: int  # independent blocks
    breadth: Breadth
    masked_maps: bool
    passes: OwnPasses


def fuse(program: Program, knobs: Config, sizes: Sizes, appetite: Appetite) -> list[Flow]:
    graph = sink_sparse_sums(prepared(program), {*program.outputs, *program.states}, sizes)
    graph = appetite.passes.on_stages(graph, program.outputs)
    graph = recompute.share(graph, sizes, _largest_scratch(program, sizes))
    groups = _fused(graph, program, knobs, sizes, appetite, forced=())
    # A map far larger than the arguments is recomputed, however costly, if it would reach memory.
    maps = {node.outputs[0] for node in graph if map_of(node)}
    huge = {tensor for tensor in maps if sizes.bytes(tensor) > _largest_scratch(program, sizes)}
    forced: set[Tensor] = set()
    while stored := huge.intersection(t for group in groups for t in group.inputs) - forced:
        forced |= stored
        groups = _fused(graph, program, knobs, sizes, appetite, forced)
    return groups


def _largest_scratch(program: Program, sizes: Sizes) -> int:
    return max(2 * sum(map(sizes.bytes, program.inputs + program.outputs)), _CACHED_BYTES)


def _fused(
    graph: Nodes,
    program: Program,
    knobs: Config,
    sizes: Sizes,
    appetite: Appetite,
    forced: Collection[Tensor],
) -> list[Flow]:
    outputs, states = frozenset([*program.outputs, *program.states]), program.states
    workers, breadth, masked_maps, passes = appetite
    graph = recompute.inline(graph, outputs, sizes, knobs["recompute"], forced)
    graph = mapped(mapped(mapped(graph, simplify.tidy), without_repeated_masks), skip_gaps)
    if knobs.get("chunks"):
        graph, states = cut_into_chunks(graph, states, program.outputs, sizes, breadth.points)
        outputs = frozenset([*program.outputs, *states])
    graph = graph if states else route_rows(graph, sizes, masked_maps, passes.takes)
    graph = factor_sums(stack_scatters(graph, outputs, sizes), sizes)
    largest = _largest_scratch(program, sizes)
    graph = expanded(graph, lambda stage: recompute.outline(stage, sizes, largest))
    graph = graph if states else expanded(graph, lambda s: outline_shifted(s, sizes, largest))
    graph = fold_copies(deduplicate(graph, outputs), outputs)

    def improved(nest: Nest) -> Nest:
        nest = walk_forwards(nest) if states else nest
        return split_divided(nest if passes.takes(nest) else solve_one_hot(nest, sizes))

    def nests_of(stage: Stage) -> list[Nest]:
        is_scratch = masked_maps and stage.outputs[0] not in outputs
        return [improved(masked_nest(stage) if is_scratch else Nest.of(stage))]

    flows = close_cycles(graph, states, improved)
    flows = fold_rearrangements(each(flows, Stage, nests_of), outputs)
    if states:
        flows = _filled_loops(flows, program, knobs, sizes, breadth)

    def merged(
        flows: Sequence[Flow], kept: Collection[Tensor], updated: Collection[Tensor] = ()
    ) -> list[Flow]:
        flows = passes.on_nests(flows, kept)
        # In a group, several threads may read an element that one of them then overwrites.
        alone = [f for f in flows if isinstance(f, Nest) and f.outputs[0] in updated]
        flows = [flow for flow in flows if flow not in alone]
        needed = frozenset(kept).union(*(nest.inputs for nest in alone))
        if knobs["siblings"] != "apart":
            flows = merge_siblings(flows, needed, sizes, knobs["siblings"] == "crossed")
        groups = each(flows, Nest, lambda nest: [Group.of(nest)])
        if knobs["groups"]:
            groups = group_nests(groups, sizes, workers, max(largest, _HUGE_BYTES))
        return [*groups, *map(Group.of, alone)]

    if passes.slab_bytes:
        flows = cut_into_slabs(flows, outputs, max(largest, passes.slab_bytes), sizes, merged)
    flows = merged(flows, outputs)
    needed = set(program.outputs).union(*(flow.inputs for flow in flows))
    return each(flows, TimeLoop, lambda loop: finished(loop, needed, breadth))


def _filled_loops(
    flows: Sequence[Flow], program: Program, knobs: Config, sizes: Sizes, breadth: Breadth
) -> list[Flow]:
    largest, crossed = _largest_scratch(program, sizes), knobs["siblings"] == "crossed"
    flows = absorb_consumers(flows, sizes, breadth, largest)
    if knobs["siblings"] != "apart":
        flows = each(flows, TimeLoop, lambda loop: [merge_members(loop, sizes, crossed)])
    if knobs["checkpoints"] == "auto":
        return add_checkpoints(flows, program.outputs, sizes, largest, None)
    if knobs["checkpoints"] != "none":
        return add_checkpoints(flows, program.outputs, sizes, 0, knobs["checkpoints"])
    return flows
