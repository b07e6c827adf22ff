"""Index arithmetic in a normal form: a linear combination of atoms, with known bounds."""

import functools
import math
from collections.abc import Iterable, Sequence

from adjoint.ir.expr import FALSE, INDEX, TRUE, Expr, const, node

Terms = dict[Expr, int]

_HUGE = 2**56


def terms(index: Expr) -> tuple[Terms, int]:
    """`index` as {atom: coefficient} and a constant offset."""
    if index.op == "const":
        return {}, index.value
    if index.op == "linear":
        return dict(zip(index.args, index.value[0], strict=True)), index.value[1]
    return {index: 1}, 0


def coefficient(index: Expr, var: Expr) -> int | None:
    """How far `index` moves when `var` grows by one, or None if that is not constant."""
    if var not in index.vars:
        return 0
    atoms, _ = terms(index)
    if any(var in atom.vars for atom in atoms if atom is not var):
        return None
    return atoms[var]


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of coefficient * index over `parts`, plus `offset`."""
    atoms: Terms = {}
    for index, factor in parts:
        offset += _accumulate(atoms, index, factor)
    if not atoms:
        return const(offset)
    varying = _normalised(tuple(atoms.items()))
    if not offset:
        return varying
    if varying.op == "const":
        return const(varying.value + offset)
    args, (factors, own) = (
        (varying.args, varying.value) if varying.op == "linear" else ((varying,), ((1,), 0))
    )
    return _sum_of(args, factors, own + offset)


@functools.lru_cache(maxsize=8192)
def _normalised(parts: tuple[tuple[Expr, int], ...]) -> Expr:
    """The points of a tile differ only in their offsets, so they share this work."""
    atoms = {atom: factor for atom, factor in parts if factor}
    if len(atoms) > 1:
        for atom, factor in atoms.items():
            if atom.op == "floormod" and (rejoined := _rejoin(atoms, atom, factor)):
                return linear(rejoined)
    if not atoms:
        return const(0)
    ordered = sorted(atoms.items(), key=lambda term: (-abs(term[1]), term[0].order))
    args, factors = zip(*ordered, strict=True)
    return _sum_of(args, factors, 0)


def _sum_of(args: tuple[Expr, ...], factors: tuple[int, ...], offset: int) -> Expr:
    if factors == (1,) and offset == 0:
        return args[0]
    lo = hi = offset
    for a, c in zip(args, factors, strict=True):
        lo, hi = (lo + c * a.lo, hi + c * a.hi) if c > 0 else (lo + c * a.hi, hi + c * a.lo)
    return node("linear", args, INDEX, (factors, offset), (lo, hi))


@functools.lru_cache(maxsize=8192)
def combined(a: Expr, b: Expr, factor: int) -> Expr:
    return linear([(a, 1), (b, factor)])


def _accumulate(atoms: Terms, index: Expr, factor: int) -> int:
    if index.op == "const":
        return int(index.value * factor)
    if index.op != "linear":
        atoms[index] = atoms.get(index, 0) + factor
        return 0
    for atom, c in zip(index.args, index.value[0], strict=True):
        atoms[atom] = atoms.get(atom, 0) + c * factor
    return int(index.value[1] * factor)


def _rejoin(atoms: Terms, remainder: Expr, factor: int) -> list[tuple[Expr, int]] | None:
    """c * (x // c) + x % c  ->  x, which flattens a reshape back to a plain offset."""
    x, divisor = remainder.args
    whole = multiply(floordiv(x, divisor), divisor)
    quotients = {a: c for a, c in terms(whole)[0].items() if a not in terms(x)[0]}
    if not quotients or any(atoms.get(a) != c * factor for a, c in quotients.items()):
        return None
    rest = [(a, c) for a, c in atoms.items() if a is not remainder]
    return [*rest, (x, factor), (whole, -factor)]


@functools.lru_cache(maxsize=4096)
def multiply(a: Expr, b: Expr) -> Expr:
    """The product, distributed so that atoms are monomials."""
    if a.is_const or b.is_const:
        return linear([(b, a.value) if a.is_const else (a, b.value)])
    (left, left_offset), (right, right_offset) = terms(a), terms(b)
    parts = [(x, c * right_offset) for x, c in left.items()]
    parts += [(y, d * left_offset) for y, d in right.items()]
    parts += [
        (_monomial([*factors(x), *factors(y)]), c * d)
        for x, c in left.items()
        for y, d in right.items()
    ]
    return linear(parts, left_offset * right_offset)


def factors(atom: Expr) -> list[Expr]:
    return [f for arg in atom.args for f in factors(arg)] if atom.op == "mul" else [atom]


def _monomial(atoms: list[Expr]) -> Expr:
    if not atoms:
        return const(1)
    result, *rest = sorted(atoms, key=lambda atom: atom.order)
    for atom in rest:
        corners = [x * y for x in (result.lo, result.hi) for y in (atom.lo, atom.hi)]
        # Products of sizes count elements in memory, so they cannot reach the clamp.
        bounds = max(min(corners), -_HUGE), min(max(corners), _HUGE)
        reads_data = bool(result.tensors or atom.tensors)
        result = node("mul", (result, atom), INDEX, None, None if reads_data else bounds)
    return result


def floordiv(x: Expr, divisor: Expr) -> Expr:
    if not divisor.is_const or divisor.value <= 0:
        return _symbolic_divmod(x, divisor)[0]
    c = divisor.value
    whole, rest = _split_multiples(x, c)
    if rest.lo // c == rest.hi // c:
        return linear([(whole, 1)], rest.lo // c)
    if common := _common_factor(rest, c):
        g, high, _ = common
        return linear([(whole, 1), (floordiv(high, const(c // g)), 1)])
    atoms, offset = terms(rest)
    inner = next(iter(atoms))
    if len(atoms) == 1 and atoms[inner] == 1 and inner.op == "floordiv" and inner.args[1].is_const:
        y, d = inner.args[0], inner.args[1].value
        if d > 0:  # (y // d + k) // c  ->  (y + k d) // (d c)
            return linear([(whole, 1), (floordiv(linear([(y, 1)], offset * d), const(c * d)), 1)])
    quotient = node("floordiv", (rest, divisor), INDEX, None, (rest.lo // c, rest.hi // c))
    return linear([(whole, 1), (quotient, 1)])


def floormod(x: Expr, divisor: Expr) -> Expr:
    if not divisor.is_const or divisor.value <= 0:
        return _symbolic_divmod(x, divisor)[1]
    c = divisor.value
    _, rest = _split_multiples(x, c)
    if rest.lo // c == rest.hi // c:
        return linear([(rest, 1)], -(rest.lo // c) * c)
    if common := _common_factor(rest, c):
        g, high, low = common
        return linear([(floormod(high, const(c // g)), g), (low, 1)])
    atoms, offset = terms(rest)
    # (y % (k c) + z) % c  ->  (y + z) % c
    wider = [a for a in atoms if a.op == "floormod" and a.args[1].is_const]
    wider = [a for a in wider if a.args[1].value % c == 0]
    if wider:
        unwrapped = [(a.args[0] if a in wider else a, k) for a, k in atoms.items()]
        return floormod(linear(unwrapped, offset), divisor)
    return node("floormod", (rest, divisor), INDEX, None, (0, c - 1))


def _split_multiples(x: Expr, c: int) -> tuple[Expr, Expr]:
    """(whole, rest) with x = c * whole + rest."""
    atoms, offset = terms(x)
    whole = linear([(a, k // c) for a, k in atoms.items() if k % c == 0], offset // c)
    return whole, linear([(a, k) for a, k in atoms.items() if k % c], offset % c)


def _common_factor(x: Expr, c: int) -> tuple[int, Expr, Expr] | None:
    """(g, high, low) with x = g * high + low, 0 <= low < g and g a proper factor of c."""
    for g in sorted({math.gcd(k, c) for k in terms(x)[0].values()} - {1}, reverse=True):
        high, low = _split_multiples(x, g)
        carry = low.lo // g
        if carry == low.hi // g:
            return g, linear([(high, 1)], carry), linear([(low, 1)], -carry * g)
    return None


def _symbolic_divmod(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """(i * n + j) // n  ->  i and (i * n + j) % n  ->  j, where 0 <= j < n."""
    whole = const(0)
    divisor_atoms, divisor_offset = terms(divisor)
    if len(divisor_atoms) == 1 and divisor_offset == 0:
        ((monomial, scale),) = divisor_atoms.items()
        for atom, k in terms(x)[0].items():
            rest = _cancel(factors(atom), factors(monomial))
            if rest is not None and k % scale == 0:
                whole = linear([(whole, 1), (_monomial(rest), k // scale)])
                x = linear([(x, 1), (atom, -k)])
    if x.equals(0) or (_is_nonneg(x) and _is_nonneg(linear([(divisor, 1), (x, -1)], -1))):
        return whole, x
    positive = divisor.lo >= 0
    if positive and x.equals(-1):
        return linear([(whole, 1)], -1), linear([(divisor, 1)], -1)
    quotient_bounds = (min(x.lo, 0), max(x.hi, 0)) if positive else None
    remainder_bounds = (0, max(divisor.hi - 1, 0)) if positive else None
    if divisor.hi < 0:
        quotient_bounds, remainder_bounds = (min(-x.hi, 0), max(-x.lo, 0)), (divisor.lo + 1, 0)
    quotient = node("floordiv", (x, divisor), INDEX, None, quotient_bounds)
    remainder = node("floormod", (x, divisor), INDEX, None, remainder_bounds)
    return linear([(whole, 1), (quotient, 1)]), remainder


def _cancel(product: list[Expr], divisors: list[Expr]) -> list[Expr] | None:
    for divisor in divisors:
        if divisor not in product:
            return None
        product.remove(divisor)
    return product


def row_major(indices: Sequence[Expr], shape: Sequence[Expr | int]) -> Expr:
    flat = const(0)
    for position, extent in zip(indices, shape, strict=True):
        flat = flat * extent + position
    return flat


def unravel(flat: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The inverse of `row_major`. An offset past the end gives a first index past its end."""
    inner: list[Expr] = []
    for extent in reversed(shape[1:]):
        flat, inner = flat // extent, [flat % extent, *inner]
    return [flat, *inner] if shape else []


def extreme(index: Expr, upper: bool) -> Expr:
    """A bound on `index` over all its axes, in terms of symbolic sizes alone."""
    atoms, offset = terms(index)
    parts = [(_extreme_atom(a, upper == (c > 0)), c) for a, c in atoms.items()]
    if any(part.is_const and abs(part.value * c) >= _HUGE for part, c in parts):
        return const(index.hi if upper else index.lo)  # the sum could wrap around
    return linear(parts, offset)


def _extreme_atom(atom: Expr, upper: bool) -> Expr:
    if atom.is_axis:
        return extreme(linear([(atom.extent, 1)], -1), True) if upper else const(0)
    if not atom.tensors:
        if not any(var.is_axis for var in atom.vars):
            return atom
        match atom:
            case Expr("mul", (a, b)) if a.lo >= 0 and b.lo >= 0:
                x, y = extreme(a, upper), extreme(b, upper)
                if terms(x)[1] * terms(y)[1] < _HUGE:
                    return multiply(x, y)
            case Expr("floordiv", (a, b)) if b.lo >= 0 and not any(v.is_axis for v in b.vars):
                return floordiv(extreme(a, upper), b)
            case Expr("floormod", (_, b)) if upper and b.lo >= 0:
                return extreme(linear([(b, 1)], -1), True)
    return const(atom.hi if upper else atom.lo)


def _is_nonneg(index: Expr) -> bool:
    if index.lo >= 0:
        return True
    symbolic = any(not (var.is_axis and var.extent.is_const) for var in index.vars)
    return symbolic and extreme(index, upper=False).lo >= 0


@functools.lru_cache(maxsize=4096)
def nonneg(index: Expr) -> Expr:
    """The condition index >= 0."""
    if _is_nonneg(index):
        return TRUE
    if _is_nonneg(linear([(index, -1)], -1)):
        return FALSE
    atoms, offset = terms(index)
    g = math.gcd(*atoms.values())
    index = linear([(a, c // g) for a, c in atoms.items()], offset // g)
    # 2 q + r - 1 >= 0 with 0 <= r < 2 does depend on r, but 2 q + r - 2 >= 0 does not.
    for c in sorted({abs(c) for c in terms(index)[0].values()} - {1}, reverse=True):
        high, low = _split_multiples(index, c)
        if low.lo // c == low.hi // c:
            return nonneg(linear([(high, 1)], low.lo // c))
    return node("nonneg", (index,), "bool")


def iszero(index: Expr) -> Expr:
    """The condition index == 0."""
    if index.lo > 0 or index.hi < 0:
        return FALSE
    if index.lo == index.hi:
        return TRUE
    atoms, offset = terms(index)
    g = math.gcd(*atoms.values())
    if offset % g:
        return FALSE
    if atoms[min(atoms, key=lambda atom: atom.order)] < 0:
        g = -g
    return node("iszero", (linear([(a, c // g) for a, c in atoms.items()], offset // g),), "bool")


def sides(index: Expr) -> tuple[Expr, Expr]:
    """(left, right) with index = left - right and no negative coefficients, to compare them."""
    atoms, offset = terms(index)
    left = [(a, c) for a, c in atoms.items() if c > 0]
    right = [(a, -c) for a, c in atoms.items() if c < 0]
    # Keep the offset away from loaded data, which may fill its type's whole range.
    if not left or (right and any(a.tensors for a, _ in right)):
        return linear(left, offset), linear(right)
    return linear(left), linear(right, -offset)
