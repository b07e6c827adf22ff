"""Random values, reads and indices."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import te

from random_programs.functions import BINARY, NUMPY, UNARY


@dataclass(frozen=True)
class Index:
    """at(xp, tensors, axes) lies in [low, high]."""

    at: Callable
    low: int
    high: int

    def then(self, function, low, high):
        return Index(lambda xp, t, axes: function(xp, self.at(xp, t, axes)), low, high)


class Expressions:
    """Expressions are functions of (xp, tensors, axes), which run on TE and on NumPy alike."""

    def __init__(self, random, dtype, longest_axis):
        self.random, self.dtype, self.longest_axis = random, dtype, longest_axis
        self.rng = np.random.default_rng(random.randrange(2**32))
        self.tensors, self.shapes, self.readable = [], [], []
        self.arrays, self.recipes = {}, {}
        self.unread = None

    def chance(self, probability):
        return self.random.random() > 1 - probability

    def extents(self, fewest, most):
        count = self.random.randint(fewest, most)
        return tuple(self.random.randint(1, self.longest_axis) for _ in range(count))

    def add(self, tensor, shape):
        self.tensors.append(tensor)
        self.shapes.append(shape)
        return len(self.tensors) - 1

    def placeholder(self, array):
        array = np.asarray(array)
        tensor = te.placeholder(array.shape, str(array.dtype), name=f"x{len(self.tensors)}")
        number = self.add(tensor, array.shape)
        self.arrays[number] = array
        return number

    def value(self, extents, depth=2):
        if depth == 0 or self.chance(0.25):
            return self.read(extents)
        a = self.value(extents, depth - 1)
        if self.chance(0.35):
            unary = self.random.choice(UNARY)
            return lambda xp, t, axes: unary(xp, a(xp, t, axes))
        b = a if self.chance(0.1) else self.value(extents, depth - 1)
        if extents and self.chance(0.1):
            condition = self.condition(extents)
            return lambda xp, *at: xp.where(condition(xp, *at), a(xp, *at), b(xp, *at))
        binary = self.random.choice(BINARY)
        return lambda xp, t, axes: binary(xp, a(xp, t, axes), b(xp, t, axes))

    def condition(self, extents):
        index = self.affine(extents)
        limit = self.random.randint(index.low, index.high)
        if self.chance(0.25):
            read = self.read(extents)
            return lambda xp, t, axes: read(xp, t, axes) > -0.31
        compare = self.random.choice([operator.le, operator.ge, operator.gt, operator.eq])
        return lambda xp, t, axes: xp.cast(compare(index.at(xp, t, axes), limit), "bool")

    def read(self, extents):
        number, self.unread = self.unread, None
        if number is None and self.readable and self.chance(0.6):
            number = self.random.choice(self.readable)
        if number is None:
            indices = [self.index(extents) for _ in range(self.random.randint(0, 3))]
            shape = [
                min(i.high - i.low + 1 + self.chance(0.2), 4 * self.longest_axis) for i in indices
            ]
            number = self.placeholder(self.rng.uniform(-1.5, 1.5, shape).astype(self.dtype))
            self.readable.append(number)
        elif extents and self.chance(0.15):
            indices = self.reshaped(extents, self.shapes[number])
        else:
            indices = [self.index(extents) for _ in self.shapes[number]]
        pairs = zip(indices, self.shapes[number], strict=True)
        return self.guarded_read(number, [self.fit(i, n) for i, n in pairs])

    def guarded_read(self, number, fitted):
        def read(xp, t, axes):
            at = [index.at(xp, t, axes) for index in fitted]
            dims = zip(at, fitted, self.shapes[number], strict=True)
            guards = [
                xp.both(i >= 0, i < n) for i, index, n in dims if index.low < 0 or index.high >= n
            ]
            value = xp.read(t[number], at)
            if not guards:
                return value
            return xp.where(functools.reduce(xp.both, guards), value, xp.const(0.3, self.dtype))

        return read

    def affine(self, extents):
        count = min(len(extents), self.random.choice([1, 1, 1, 2, 2, 3]))
        chosen = self.random.sample(range(len(extents)), count)
        steps = {n: self.random.choice([1, 1, 1, 1, 2, 2, 3, 5, -1, -2]) for n in chosen}
        ends = [step * (extents[n] - 1) for n, step in steps.items()]

        def at(xp, t, axes):
            return sum((axes[n] * step for n, step in steps.items()), xp.const(0, "int32"))

        return Index(at, sum(min(e, 0) for e in ends), sum(max(e, 0) for e in ends))

    def index(self, extents):
        index, c = self.affine(extents), self.random.randint(2, 4)
        match self.random.choice(["affine"] * 7 + ["div", "mod", "float", "data", "sum"]):
            case "div":
                return index.then(
                    lambda xp, i: (i + 1) // c, (index.low + 1) // c, (index.high + 1) // c
                )
            case "mod":
                return index.then(lambda xp, i: i % c, 0, c - 1)
            case "float":
                scale = self.random.choice([0.25, 0.3, 0.5, 0.7, 1.7])

                def scaled(xp, i):
                    product = xp.cast(i, "float32") * xp.const(scale, "float32")
                    return xp.cast(xp.floor(product), "int32")

                return index.then(scaled, *(int(scaled(NUMPY, i)) for i in (index.low, index.high)))
            case "data":
                dtype = self.random.choice(["int32", "int64"])
                ids = self.rng.integers(0, c, index.high - index.low + 1).astype(dtype)
                n = self.placeholder(ids)
                return Index(
                    lambda xp, t, i: xp.read(t[n], [index.at(xp, t, i) - index.low]), 0, c - 1
                )
            case "sum":
                other = self.index(extents)
                low, high = index.low + other.low, index.high + other.high
                return Index(lambda *at: index.at(*at) + other.at(*at), low, high)
        return index

    def reshaped(self, extents, shape):
        def digit(n):
            def at(xp, t, axes):
                steps = zip(axes, extents, strict=True)
                flat = functools.reduce(lambda offset, step: offset * step[1] + step[0], steps, 0)
                return flat // math.prod(shape[n + 1 :]) % shape[n]

            return Index(at, 0, shape[n] - 1)

        return [digit(n) for n in range(len(shape))]

    def fit(self, index, size):
        """`index`, brought into [0, size) or else left for the read to guard."""
        span = index.high - index.low
        start = self.random.randint(*sorted((0, size - 1 - span)))
        index = index.then(lambda xp, i, low=index.low: i + (start - low), start, start + span)
        if span < size:
            return index
        match self.random.choice(["guard", "wrap", "clamp", "reflect"]):
            case "wrap":
                return index.then(lambda xp, i: i % size, 0, size - 1)
            case "clamp":
                return index.then(lambda xp, i: xp.maximum(xp.minimum(i, size - 1), 0), 0, size - 1)
            case "reflect" if -size < index.low and index.high < 2 * size - 1:
                return index.then(
                    lambda xp, i: xp.where(i < 0, -i, xp.where(i < size, i, 2 * size - 2 - i)),
                    0,
                    size - 1,
                )
        return index
