"""Gives a stage the masks that all its readers have.

s[i, j] = sum(q[i, d] * k[j, d] for d)       ->    ... for d where j <= i
m[i] = max(s[i, j] for j where j <= i)
"""

import functools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from adjoint.ir import build
from adjoint.ir.expr import TRUE, Expr, Tensor, walk
from adjoint.ir.stage import Nodes, Stage, equations_in
from schedules.fusion.masks.forms import candidates_in
from schedules.nests.masks import assuming, masks_in, masks_of

Masks = list[Expr]


def only_what_is_read(graph: Nodes, whole: Collection[Tensor]) -> Nodes:
    """The tensors in `whole` are needed everywhere."""
    uses: dict[Tensor, list[tuple[Expr, Masks]]] = defaultdict(list)
    needed, result, graph = set(whole), [], _bounds_first(graph)
    place = {tensor: n for n, node in enumerate(graph) for tensor in node.outputs}
    for n, node in reversed(list(enumerate(graph))):
        if not (stage := node.equation):
            needed.update(node.inputs)
        else:
            reads = [use for tensor in stage.outputs for use in uses[tensor]]
            if reads and needed.isdisjoint(stage.outputs):
                masks = functools.reduce(_common, (_at_source(stage, *use) for use in reads))
                known = [m for m in masks if all(place.get(t, -1) < n for t in m.tensors)]
                node = stage = _restricted(stage, known)
            for read, masks in _masks_over_reads(stage).items():
                uses[read.value].append((read, masks))
        result.append(node)
    return result[::-1]


def without_repeated_masks(stage: Stage) -> Stage:
    """Inlining brings a producer's masks into a stage that has them already."""
    if not (masks := masks_of(stage)):
        return stage
    if stage.reducer:
        return replace(stage, values=tuple(assuming(masks, stage.values)))
    condition, value, zero = stage.values[0].args
    return replace(stage, values=(build.select(condition, assuming(masks, [value])[0], zero),))


def _bounds_first(graph: Nodes) -> Nodes:
    """What masks read is computed as early as it can be, so that more stages can use them."""
    masks = (m for s in equations_in(graph) for m in masks_in(s.where) + candidates_in(s.values))
    pending, early = [tensor for mask in masks for tensor in mask.tensors], set()
    producers = {tensor: n for n, node in enumerate(graph) for tensor in node.outputs}
    while pending:
        if (n := producers.get(pending.pop())) is not None and n not in early:
            early.add(n)
            pending += graph[n].inputs
    return [graph[n] for n in sorted(range(len(graph)), key=lambda n: n not in early)]


def _restricted(stage: Stage, masks: Masks) -> Stage:
    if not masks:
        return stage
    if stage.reducer:
        return without_repeated_masks(replace(stage, where=build.all_of([*masks, stage.where])))
    (value,) = assuming(masks, stage.values)
    return replace(stage, values=(build.select(build.all_of(masks), value, 0),))


def _at_source(source: Stage, read: Expr, masks: Masks) -> Masks:
    """The masks that depend only on which element is read, in the axes of what computes it."""
    there = {at: a for a, at in zip(source.axes, read.args, strict=True) if at.is_axis}
    own = (m for m in masks if all(var in there for var in m.vars if var.is_axis))
    return masks_in(build.substitute(build.all_of(own), there))


def _common(first: Masks, second: Masks) -> Masks:
    ours, theirs = build.all_of(first), build.all_of(second)
    both = (m for m in first + second if build.implies(ours, m) and build.implies(theirs, m))
    return list(dict.fromkeys(both))


def _masks_over_reads(stage: Stage) -> dict[Expr, Masks]:
    """For each read, the masks outside which its value is not used."""
    over: dict[Expr, Masks] = dict.fromkeys(stage.values, masks_in(stage.where))
    over[stage.where] = []
    for expr in reversed(walk(stage.exprs)):
        guards = [TRUE, expr.args[0], ~expr.args[0]] if expr.op == "select" else []
        for n, arg in enumerate(expr.args):
            masks = over[expr] + masks_in(guards[n]) if guards else over[expr]
            over[arg] = _common(over[arg], masks) if over.get(arg) else over.get(arg, masks)
    return {read: over[read] for read in stage.reads}
