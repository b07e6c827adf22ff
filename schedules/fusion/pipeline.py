"""The passes from a program to groups of nests, in order, under the fusion knobs."""

from collections.abc import Collection

from adjoint.ir.expr import Tensor
from adjoint.ir.stage import Opaque, Stage
from schedules.fusion import precision, recompute, simplify
from schedules.fusion.axes import split_divided
from schedules.fusion.dilation import skip_gaps
from schedules.fusion.factoring import factor_sums
from schedules.fusion.graph import Graph, deduplicate, fold_copies, prune
from schedules.fusion.groups import Group, group_nests
from schedules.fusion.layouts import fold_rearrangements
from schedules.fusion.scatter import solve_one_hot
from schedules.fusion.siblings import merge_siblings
from schedules.fusion.stacking import stack_scatters
from schedules.nest import Nest
from schedules.program import Program
from schedules.task import Config
from schedules.work import Sizes

KNOBS: dict[str, tuple[object, ...]] = {
    "recompute": (8, 1, 100),  # operations an element that may be repeated to save storing it
    "siblings": ("crossed", "aligned", "apart"),
    "groups": (True, False),
}
"""Each knob's choices, the default first."""

_CACHED_BYTES = 2**18


def fuse(program: Program, knobs: Config, sizes: Sizes, workers: int) -> list[Group | Opaque]:
    graph = recompute.share(_prepared(program), sizes, _largest_scratch(program, sizes))
    groups = _fused(graph, program, knobs, sizes, workers, forced=())
    # A map far larger than the arguments is recomputed, however costly, if it would reach memory.
    maps = {s.outputs[0] for s in graph if isinstance(s, Stage) and s.reducer is None}
    huge = {tensor for tensor in maps if sizes.bytes(tensor) > _largest_scratch(program, sizes)}
    forced: set[Tensor] = set()
    while stored := huge.intersection(t for group in groups for t in group.inputs) - forced:
        forced |= stored
        groups = _fused(graph, program, knobs, sizes, workers, forced)
    return groups


def _largest_scratch(program: Program, sizes: Sizes) -> int:
    return max(2 * sum(map(sizes.bytes, program.inputs + program.outputs)), _CACHED_BYTES)


def _prepared(program: Program) -> Graph:
    graph: Graph = []
    for stage in prune(program.stages, program.outputs):
        graph += (
            precision.widen(simplify.define_divisions(stage))
            if isinstance(stage, Stage)
            else [stage]
        )
    graph = deduplicate(_tidied(graph), program.outputs)
    graph = fold_copies(graph, program.outputs)
    return [simplify.unroll_short(s) if isinstance(s, Stage) else s for s in graph]


def _tidied(graph: Graph) -> Graph:
    return [simplify.tidy(stage) if isinstance(stage, Stage) else stage for stage in graph]


def _fused(
    graph: Graph,
    program: Program,
    knobs: Config,
    sizes: Sizes,
    workers: int,
    forced: Collection[Tensor],
) -> list[Group | Opaque]:
    outputs = frozenset(program.outputs)
    graph = _tidied(recompute.inline(graph, outputs, sizes, knobs["recompute"], forced))
    graph = [skip_gaps(stage) if isinstance(stage, Stage) else stage for stage in graph]
    graph = factor_sums(stack_scatters(graph, outputs, sizes), sizes)
    largest = _largest_scratch(program, sizes)
    graph = [part for stage in graph for part in recompute.outline(stage, sizes, largest)]
    graph = fold_copies(deduplicate(graph, outputs), outputs)
    nests = [
        stage if isinstance(stage, Opaque) else split_divided(solve_one_hot(Nest.of(stage), sizes))
        for stage in graph
    ]
    nests = fold_rearrangements(nests, outputs)
    if knobs["siblings"] != "apart":
        nests = merge_siblings(nests, outputs, sizes, crossed=knobs["siblings"] == "crossed")
    if knobs["groups"]:
        return group_nests(nests, sizes, workers)
    return [nest if isinstance(nest, Opaque) else Group.of(nest) for nest in nests]
