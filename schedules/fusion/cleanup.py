"""Removes the stages that nothing needs, or that repeat or copy others."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor
from adjoint.ir.stage import Node, Nodes, Stage, expanded, map_of, mapped
from schedules.frontend.program import Program, copy_of
from schedules.fusion import precision, simplify
from schedules.fusion.positions import as_first_extreme
from schedules.fusion.simplify import is_empty


def prepared(program: Program) -> Nodes:
    """The stages in their plainest form, before any choice is made."""
    outputs = {*program.outputs, *program.states}
    graph = mapped(prune(program.stages, outputs), simplify.define_divisions)
    graph = expanded(graph, as_first_extreme)
    graph = mapped(expanded(graph, precision.widen), simplify.tidy)
    graph = fold_copies(deduplicate(graph, outputs), outputs)
    return mapped(graph, simplify.unroll_short)


def prune(graph: Sequence[Node], outputs: Collection[Tensor]) -> Nodes:
    needed, kept = {tensor for tensor in outputs if not is_empty(tensor)}, []
    for stage in reversed(graph):
        if needed.intersection(stage.outputs):
            needed.update(stage.inputs)
            kept.append(stage)
    return kept[::-1]


def deduplicate(graph: Nodes, outputs: Collection[Tensor]) -> Nodes:
    """Computes equal stages once. A max whose position is tracked elsewhere becomes that stage."""
    first: dict[object, int] = {}
    same: dict[Tensor, Tensor] = {}
    kept: Nodes = []
    for node in (node.renamed(same) for node in graph):
        if not (stage := node.equation):
            kept.append(node)
            continue
        key, value_key = _keys(stage)
        position = first.get(key)
        if (
            position is None
            and value_key in first
            and _adds_position(stage, kept[first[value_key]])
        ):
            position = first[key] = first[value_key]
            kept[position] = replace(stage, outputs=(kept[position].outputs[0], stage.outputs[1]))
        if position is None:
            first[key] = len(kept)
            first.setdefault(value_key, len(kept))
            kept.append(stage)
            continue
        for tensor, twin in zip(stage.outputs, kept[position].outputs, strict=False):
            if tensor is not twin:
                same[tensor] = twin
                if tensor in outputs:
                    kept.append(copy_of(twin, tensor))
    return kept


def _keys(stage: Stage) -> tuple[object, object]:
    """What the stage computes, and what its first output alone is."""
    domain = stage.axes, stage.reduce_axes, stage.where
    kind = stage.reducer.kind if stage.reducer else None
    key = domain, stage.values, stage.reducer if kind == "custom" else kind
    if kind in ("argmax", "argmin"):
        return key, (domain, stage.values[:1], kind.removeprefix("arg"))
    return key, key


def _adds_position(stage: Stage, earlier: Node) -> bool:
    return len(earlier.outputs) == 1 and not stage.values[1].tensors


def fold_copies(graph: Nodes, outputs: Collection[Tensor]) -> Nodes:
    """Lets a stage write straight into the tensor that only copies or crops it."""
    producers = {tensor: stage for stage in graph for tensor in stage.outputs}
    readers = Counter(tensor for stage in graph for tensor in stage.inputs)
    names: dict[Tensor, Tensor] = {}
    kept: Nodes = []
    for node in graph:
        if (stage := map_of(node)) and len(stage.reads) == 1:
            source, target = stage.inputs[0], stage.outputs[0]
            if source in producers and source not in outputs and source not in names:
                if target in outputs and stage == copy_of(source, target):
                    names[source] = target
                    continue
                if readers[source] == 1:
                    node = _cropped(producers[source].equation, stage) or stage
        kept.append(node)
    return prune([node.renamed(names) for node in kept], outputs)


def _cropped(producer: Stage | None, crop: Stage) -> Stage | None:
    """The reduction `producer`, computed only at the elements that `crop` copies."""
    if not producer or producer.reducer is None or len(producer.outputs) > 1:
        return None
    (read,), mask = crop.reads, TRUE
    match crop.values[0]:
        case Expr("select", (condition, value, fill)) if value is read and not condition.tensors:
            if fill is not producer.reducer.identity[0]:
                return None
            mask = condition
        case value if value is not read:
            return None
    shapes = crop.outputs[0].shape, read.value.shape
    if not all(extent.is_const for shape in shapes for extent in shape):
        return None
    copied, computed = (math.prod(extent.value for extent in shape) for shape in shapes)
    broadcasts = any(a not in read.vars and not a.extent.equals(1) for a in crop.axes)
    if broadcasts or (mask is TRUE and copied >= computed):
        return None
    moved = dict(zip(producer.axes, read.args, strict=True))
    where, value = build.substitute_all(producer.exprs, moved)
    return Stage(
        crop.outputs, crop.axes, (value,), producer.reduce_axes, producer.reducer, mask & where
    )
