"""Replaces each plane, and the maps over it, by chains in the stages that reduce them.

Inside a chain, values that the formula stores in 16 bits stay in float32.
"""

from collections.abc import Collection, Iterator, Mapping

from adjoint.ir import build
from adjoint.ir.expr import HALVES, Expr, Tensor, walk
from adjoint.ir.stage import Node, Nodes, Stage, equations_in, map_of
from schedules.cuda.gpu import Gpu
from schedules.cuda.tensor.planning.planes import Plane
from schedules.cuda.tensor.planning.precision import Halves
from schedules.cuda.tensor.planning.readers import Readers
from schedules.cuda.tensor.recipe import Unfit
from schedules.cuda.tensor.space import fits
from schedules.fusion.cleanup import prune
from schedules.fusion.recompute import LARGEST_BODY
from schedules.work import Sizes

_SPARSEST = 8  # a stage that reads less than this share of a plane computes just those elements


def planes_in(graph: Nodes, halves: Halves, sizes: Sizes) -> dict[Tensor, Plane]:
    found = ((stage, Plane.of(stage, halves, sizes)) for stage in equations_in(graph))
    return {stage.outputs[0]: plane for stage, plane in found if plane}


def with_chains(
    graph: Nodes, outputs: Collection[Tensor], halves: Halves, gpu: Gpu, sizes: Sizes
) -> Nodes:
    """A plane stays in memory if any stage needs it in a way that no chain serves."""
    planes = planes_in(graph, halves, sizes)
    while planes:
        walker, result, stored = _Walker(planes, halves, gpu, sizes), Nodes(), set[Tensor]()
        for node in graph:
            try:
                result += walker.visited(node)
            except Unfit:
                stored |= walker.planes_under(node.inputs)
        if not (stored := stored | walker.planes_under(outputs)):
            return prune(result, outputs)
        planes = {tensor: plane for tensor, plane in planes.items() if tensor not in stored}
    return graph


class _Walker:
    def __init__(
        self, planes: Mapping[Tensor, Plane], halves: Halves, gpu: Gpu, sizes: Sizes
    ) -> None:
        self._planes, self._gpu, self._sizes = planes, gpu, sizes
        self._readers = Readers(planes, halves, sizes)
        self._smallest = min(sizes.points(plane.axes) for plane in planes.values())
        self._maps: dict[Tensor, Stage] = {}  # which are put where they are read
        self._reduced: set[Tensor] = set()  # by chains, to one value for each row

    def planes_under(self, tensors: Collection[Tensor]) -> set[Tensor]:
        return self._planes.keys() & self._sources(tensors)

    def _sources(self, tensors: Collection[Tensor]) -> set[Tensor]:
        """What is read in their place, once the maps are inlined."""
        read = (self._maps[t].inputs if t in self._maps else (t,) for t in tensors)
        return set[Tensor]().union(*read)

    def visited(self, node: Node) -> Iterator[Node]:
        """The nodes in its place. Those that nothing then reads are pruned later."""
        planes, sizes, tensor = self.planes_under(node.inputs), self._sizes, node.outputs[0]
        if not planes:
            if (stage := map_of(node)) and (self._is_wide(stage) or self._rounds_a_result(stage)):
                whole = self._inlined(stage)
                self._maps[tensor] = whole if len(walk(whole.exprs)) <= LARGEST_BODY else stage
            yield from self._planes[tensor].lengths if tensor in self._planes else ()
            yield node
            return
        if not node.equation or tensor in self._planes:
            raise Unfit
        stage = self._inlined(node.equation)
        points = sizes.points(stage.axes + stage.reduce_axes)
        if len(walk(stage.exprs)) > LARGEST_BODY:
            raise Unfit
        if _SPARSEST * points <= min(map(sizes.elements, planes)):
            yield from self._picking(stage)
        elif not stage.reducer:
            self._maps[tensor] = stage
        else:
            yield from self._reducing(stage)

    def _reducing(self, stage: Stage) -> Nodes:
        if self._planes.keys().isdisjoint(stage.inputs):  # inlining has simplified them away
            return [stage]
        chain, rest = self._readers.chain_of(stage)
        if not fits(chain, self._gpu, self._sizes):
            raise Unfit
        if chain.width is None:
            self._reduced.update(stage.outputs)
        return [chain, *rest]

    def _is_wide(self, stage: Stage) -> bool:
        """Whether it spreads smaller tensors over a plane, as a mask or a bias does."""
        size = self._sizes.elements(stage.outputs[0])
        largest = max(map(self._sizes.elements, self._sources(stage.inputs)), default=0)
        return size >= max(self._smallest, 2 * largest)

    def _rounds_a_result(self, stage: Stage) -> bool:
        match stage.values[0]:
            case Expr("cast", (Expr("load") as read,)) if read.value in self._reduced:
                return stage.outputs[0].dtype in HALVES
        return False

    def _inlined(self, stage: Stage) -> Stage:
        unrounded: dict[Expr, Expr] = {}

        def rule(expr: Expr) -> Expr | None:
            if expr.op == "cast" and expr.dtype == "float32":
                return _widened(expr.args[0], unrounded)
            if expr.op != "load" or not (source := self._maps.get(expr.value)):
                return None
            point = dict(zip(source.axes, expr.args, strict=True))
            value = build.substitute(source.values[0], point)
            from_data = (b for b in build.conjuncts(build.in_bounds(expr)) if b.tensors)
            value = build.select(build.all_of(from_data), value, 0)
            unrounded.update((e, e.args[0]) for e in _branches(value) if _is_rounding(e))
            return value

        return stage.rewritten(lambda exprs: build.transform(exprs, rule))

    def _picking(self, stage: Stage) -> Iterator[Stage]:
        reads = {}
        for read in stage.reads:
            if read.value in self._planes:
                picked, reads[read] = self._planes[read.value].picked(read)
                yield picked
        yield stage.rewritten(lambda exprs: build.substitute_all(exprs, reads))


def _is_rounding(expr: Expr) -> bool:
    return expr.op == "cast" and expr.dtype in HALVES and expr.args[0].dtype == "float32"


def _branches(value: Expr) -> list[Expr]:
    if value.op != "select":
        return [value]
    return [branch for arm in value.args[1:] for branch in _branches(arm)]


def _widened(value: Expr, unrounded: Mapping[Expr, Expr]) -> Expr:
    if value.op == "select" and any(branch in unrounded for branch in _branches(value)):
        return build.select(value.args[0], *(_widened(arm, unrounded) for arm in value.args[1:]))
    return unrounded[value] if value in unrounded else build.cast(value, "float32")
