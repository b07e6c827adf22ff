"""Random masks, ragged loops and top-k."""

import math

import numpy as np
from tvm import te, topi

from random_programs.functions import BINARY, NUMPY, TE, UNARY
from random_programs.stages import Stages


class Sparse(Stages):
    def long_extents(self, count):
        return tuple(self.random.randint(12, 45) for _ in range(count))

    def reduced(self, shape, length, value, reducer="sum", where=None):
        """Over a last axis of `length`."""

        def body(*i):
            k = te.reduce_axis((0, length))
            at = TE, self.tensors, (*i, k.var)
            return getattr(te, reducer)(value(*at), k, where=where(*at) if where else None)

        def recipe(values):
            at = NUMPY, values, np.indices((*shape, length), sparse=True)
            fill = {"sum": 0, "max": -math.inf, "min": math.inf}[reducer]
            terms = np.where(where(*at) if where else True, value(*at), fill)
            return getattr(np.broadcast_to(terms, (*shape, length)), reducer)(-1)

        number = self.add(te.compute(shape, body, f"t{len(self.tensors)}"), shape)
        self.recipes[number] = recipe
        return number

    def mask(self, rows, columns):
        """A function of (xp, tensors, i, j)."""
        random, c = self.random, self.random.randint(2, 9)
        dtype = random.choice(["int32", "int64"])
        match random.choice(["causal", "window", "blocks", "stride", "data", "either", "both"]):
            case "causal":
                return lambda xp, t, i, j: j <= i + (c - 3)
            case "window":
                return lambda xp, t, i, j: xp.abs(i - j) <= c
            case "blocks":
                return lambda xp, t, i, j: i // c == j // c
            case "stride":
                return lambda xp, t, i, j: (i + j) % c == 1
            case "data":
                ends = self.placeholder(self.rng.integers(0, columns + 3, rows).astype(dtype))
                return random.choice(
                    [
                        lambda xp, t, i, j: j <= xp.read(t[ends], [i]),
                        lambda xp, t, i, j: j + c > xp.read(t[ends], [i]),
                    ]
                )
            case "either":
                a, b = self.mask(rows, columns), self.mask(rows, columns)
                return lambda *at: a(*at) | b(*at)
        a, b = self.mask(rows, columns), self.mask(rows, columns)
        return lambda *at: a(*at) & b(*at)

    def operand(self, extents):
        """A tensor with these axes in any order. It may lack the batch, or be in a function."""
        order = [n for n in range(len(extents)) if n >= len(extents) - 2 or self.chance(0.8)]
        self.random.shuffle(order)
        number = self.placeholder(
            self.rng.uniform(-1, 1, [extents[n] for n in order]).astype(self.dtype)
        )
        unary = self.random.choice(UNARY) if self.chance(0.3) else lambda xp, x: x
        return lambda xp, t, i: unary(xp, xp.read(t[number], [i[n] for n in order]))

    def product(self, plane, depth):
        """A sum of products of a row's values and a column's, then any function of it."""
        *batch, rows, columns = plane
        left, right = (self.operand((*batch, side, depth)) for side in (rows, columns))
        sums = self.reduced(
            plane,
            depth,
            lambda xp, t, i: left(xp, t, (*i[:-2], i[-1])) * right(xp, t, (*i[:-3], *i[-2:])),
        )
        axes = self.random.choice([[-1], [-2], [-1], [-2, -1]])
        sides = tuple(plane[n] for n in axes)
        other = self.value(sides, 1) if self.chance(0.3) else self.operand(sides)
        binary = self.random.choice(BINARY)
        return self.pointwise(
            plane,
            lambda xp, t, i: binary(xp, xp.read(t[sums], i), other(xp, t, [i[n] for n in axes])),
        )

    def add_masked_chain(self, of_products=False):
        """Scores, a mask, perhaps a softmax, and a sum along one side."""
        random, (rows, columns) = self.random, self.long_extents(2)
        batch, (width,) = self.extents(0, 1), self.extents(1, 1)
        if of_products:  # large enough for a GPU to fuse
            rows, columns, width = rows + 52, columns + 52, width + 7
        plane, mask = (*batch, rows, columns), self.mask(rows, columns)
        if of_products:
            scores = self.product(plane, random.choice([8, 11, 16]))
        else:
            scores = self.reduced(plane, width, self.value((*plane, width), 1))
        softmax, other = self.chance(0.6), self.chance(0.3)
        fill = random.choice([-math.inf, -1e4]) if softmax else 0

        def read(number, count=None):
            return lambda xp, t, i: xp.read(t[number], i[:count])

        def masked(xp, t, i):
            kept = xp.cast(mask(xp, t, *i[-2:]), "bool")
            return xp.where(kept, xp.sin(read(scores)(xp, t, i)), xp.const(fill, self.dtype))

        weights = filled = self.pointwise(plane, masked)
        if softmax:
            top = read(self.reduced(plane[:-1], columns, read(filled), "max"), -1)
            e = read(
                self.pointwise(plane, lambda xp, *at: xp.exp(read(filled)(xp, *at) - top(xp, *at)))
            )
            total = read(self.reduced(plane[:-1], columns, e), -1)
            weights = self.pointwise(plane, lambda *at: e(*at) / total(*at))
        kept, summed = (columns, rows) if other else (rows, columns)
        self.unread, sides = None, (*batch, width, summed)
        value = self.operand(sides) if of_products else self.value(sides, 1)

        def term(xp, t, i):
            *b, row, d, k = i
            weight = xp.read(t[weights], (*b, k, row) if other else (*b, row, k))
            return weight * value(xp, t, (*b, d, k))

        self.finish(self.reduced((*batch, kept, width), summed, term))

    def add_ragged(self):
        """Over ranges that are read from data, or over the entries that name a row."""
        random, (rows, entries), (width,) = self.random, self.long_extents(2), self.extents(1, 1)
        dtype, reducer = (
            random.choice(["int32", "int64"]),
            random.choice(["sum", "sum", "max", "min"]),
        )
        x = self.placeholder(self.rng.uniform(-1.5, 1.5, entries).astype(self.dtype))
        other, shape = self.value((rows, width, entries), 1), (rows, width)

        def value(xp, t, i):
            return xp.read(t[x], i[2:]) * xp.cos(other(xp, t, i))

        if self.chance(0.3):
            ids = self.placeholder(self.rng.integers(0, rows, entries).astype(dtype))
            named = lambda xp, t, i: xp.cast(xp.read(t[ids], i[2:]) == i[0], "bool")  # noqa: E731
            number = self.reduced(shape, entries, value, reducer, named)
        else:
            offsets = self.rng.integers(0, entries + 1, rows + 1).astype(dtype)
            n = self.placeholder(np.sort(offsets) if self.chance(0.7) else offsets)

            def inside(xp, t, i):
                return xp.both(xp.read(t[n], [i[0]]) <= i[2], i[2] < xp.read(t[n], [i[0] + 1]))

            def body(i, d):
                k = te.reduce_axis((self.tensors[n][i], self.tensors[n][i + 1]))
                return getattr(te, reducer)(value(TE, self.tensors, (i, d, k.var)), k)

            number = self.reduced(shape, entries, value, reducer, inside)
            self.tensors[number] = (
                te.compute(shape, body) if self.chance(0.8) else self.tensors[number]
            )
        # An empty maximum is infinite.
        self.finish(self.pointwise(shape, lambda xp, t, i: xp.tanh(xp.read(t[number], i))))

    def add_top_k(self):
        (length,), rest, ascending = self.long_extents(1), self.extents(0, 2), self.chance(0.5)
        axis, k = self.random.randint(0, len(rest)), self.random.randint(1, 6)
        shape = *rest[:axis], length, *rest[axis:]
        x = self.pointwise(shape, self.value(shape))
        result = topi.topk(self.tensors[x], k, axis, "values", ascending)
        number, sign = self.add(result, (*rest[:axis], k, *rest[axis:])), 1 if ascending else -1
        self.recipes[number] = lambda values: (
            sign * np.sort(sign * values[x], axis).take(range(k), axis)
        )
        self.finish(number)
