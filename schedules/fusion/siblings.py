"""Merges nests that walk the same points, so that they share their loads and arithmetic."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from adjoint.ir import build, index
from adjoint.ir.expr import Expr, Tensor, loads, walk
from adjoint.ir.stage import Flow
from schedules.fusion.axes import unroll
from schedules.fusion.greedy import Offer, each, merge_greedily
from schedules.fusion.recompute import LARGEST_BODY
from schedules.nests.masks import live_points, masks_in
from schedules.nests.nest import Nest
from schedules.nests.operands import padded_read
from schedules.work import Sizes, op_cost

_LONGEST_UNROLLED = 4
_MOST_WRITES = 12
_LOAD_COST = 2.0


def merge_siblings(
    nests: Sequence[Flow], outputs: Collection[Tensor], sizes: Sizes, crossed: bool
) -> list[Flow]:
    """With `crossed`, a nest may hold reductions along two different sets of axes:

    for i, j: da[i] += f(i, j)      ->     for i, j: v = f(i, j); da[i] += v; db[j] -= v
    for j, i: db[j] -= f(i, j)
    """
    merged = merge_greedily(nests, Nest, lambda a, b: merged_siblings(a, b, sizes, crossed))
    needed = set(outputs).union(*(nest.inputs for nest in merged))
    kept = each(merged, Nest, lambda nest: [_without_unread(nest, needed)])
    return [nest for nest in kept if nest.outputs]


def merged_siblings(first: Nest, second: Nest, sizes: Sizes, crossed: bool) -> Offer[Nest] | None:
    offers = (_merged(a, b, sizes, 2 if crossed else 1) for a, b in _equal_ranks(first, second))
    return max(filter(None, offers), key=lambda offer: offer[0], default=None)


def _without_unread(nest: Nest, needed: set[Tensor]) -> Nest:
    return replace(nest, writes=tuple(w for w in nest.writes if needed.intersection(w.tensors)))


def _equal_ranks(first: Nest, second: Nest) -> Iterator[tuple[Nest, Nest]]:
    """The pair as it is, or with a short axis that only one of them has unrolled."""
    surplus = len(first.axes) - len(second.axes)
    if any(write.cover for write in first.writes + second.writes):
        return
    if surplus == 0:
        yield first, second
    elif abs(surplus) == 1:
        longer = first if surplus > 0 else second
        for short in longer.axes:
            owned = all(short in write.owned for write in longer.writes)
            rest = Counter(a.extent for a in longer.axes if a is not short)
            matches = rest == Counter(a.extent for a in (second if surplus > 0 else first).axes)
            brief = short.extent.is_const and 0 < short.extent.value <= _LONGEST_UNROLLED
            if owned and matches and brief and short not in longer.where.vars:
                flat = unroll(longer, short)
                yield (flat, second) if surplus > 0 else (first, flat)


def _merged(first: Nest, second: Nest, sizes: Sizes, most_sets: int) -> Offer[Nest] | None:
    if sizes.points(first.axes) != sizes.points(second.axes):
        return None
    mapping = _match_axes(first, second)
    if mapping is None or len(first.writes) + len(second.writes) > _MOST_WRITES:
        return None
    second = second.renamed(mapping)
    stored = {w.targets[0]: w.values[0] for w in first.writes if w.reducer is None}
    forwarded = [read for read in second.reads if read.value in first.outputs]
    alike = set(build.conjuncts(second.where)) == set(build.conjuncts(first.where))
    if not alike or any(read not in stored for read in forwarded):
        return None
    if forwarded:
        second = second.substituted({read: stored[read] for read in forwarded}, second.axes)
    nest = Nest(first.axes, first.writes + second.writes, first.where)
    reduced_sets = {nest.reduced(write) for write in nest.writes if write.reducer}
    if len(reduced_sets) > most_sets or len(walk(nest.exprs)) > LARGEST_BODY:
        return None
    # Only what changes at every point counts: a register tile already shares the rest.
    theirs, every_axis = set(walk(second.values)), set(nest.axes)
    shared = [e for e in walk(first.values) if e in theirs and every_axis <= e.vars]
    points = live_points(nest.axes, masks_in(nest.where), sizes)
    streamed = [e for e in loads(shared) if 2 * sizes.elements(e.value) > points]
    saved = sum(op_cost(e) for e in shared if padded_read(e) is None)
    saved += _LOAD_COST * len(set(streamed).intersection(shared)) + len(forwarded)
    if not saved:
        return None
    # Two reductions that leave an axis to vectorise in common go together best.
    awkward = len(reduced_sets) > 1 and not every_axis.difference(*reduced_sets)
    return saved * points / (len(reduced_sets) + awkward or 1), lambda: nest


def _match_axes(first: Nest, second: Nest) -> dict[Expr, Expr] | None:
    """A renaming of the axes of `second` under which it accesses tensors as `first` does."""
    pairs = [
        (mine, theirs)
        for theirs in second.reads
        for mine in first.targets + first.reads
        if mine.value is theirs.value and len(mine.vars) == len(theirs.vars)
    ]
    mapping: dict[Expr, Expr] = {}
    for mine, theirs in sorted(pairs, key=lambda pair: -len(pair[0].vars)):
        extended = _unify(mine, theirs, mapping)
        if extended is not None and build.substitute(theirs, extended) is mine:
            mapping = extended
    unmatched = [a for a in first.axes if a not in mapping.values()]
    for candidate in (a for a in second.axes if a not in mapping):
        twin = next((a for a in unmatched if a.extent is candidate.extent), None)
        if twin is None:
            return None
        unmatched.remove(twin)
        mapping[candidate] = twin
    return mapping


def _unify(mine: Expr, theirs: Expr, known: dict[Expr, Expr]) -> dict[Expr, Expr] | None:
    mapping = dict(known)
    for my_index, their_index in zip(mine.args, theirs.args, strict=True):
        my_terms = index.terms(my_index)[0]
        for atom, factor in index.terms(their_index)[0].items():
            if atom.is_axis and atom not in mapping:
                twins = [
                    a
                    for a, c in my_terms.items()
                    if c == factor and a.is_axis and a.extent is atom.extent
                    if a not in mapping.values()
                ]
                if not twins:
                    return None
                mapping[atom] = twins[0]
    return mapping
