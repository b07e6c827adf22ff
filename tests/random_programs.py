"""Random tensor programs, each written twice: in TE, and in NumPy as an independent reference.

    @given(programs())
    def test_something(program):
        expected = program.reference(*program.arrays)

`random_program(random.Random(seed))` makes one without Hypothesis.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st
from tvm import te, tirx, topi

import adjoint

_SHARED = ("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "atan", "atan2", "floor", "abs")
TE = SimpleNamespace(
    **{name: getattr(tirx, name) for name in _SHARED},
    erf=te.erf,
    sigmoid=te.sigmoid,
    power=te.power,
    maximum=te.max,
    minimum=te.min,
    where=te.if_then_else,
    both=te.all,
    cast=lambda x, dtype: tirx.convert(x).astype(dtype),
    const=te.const,
    read=lambda tensor, indices: tensor(*indices),
)
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in (*_SHARED, "power", "maximum", "minimum", "where")},
    erf=np.vectorize(math.erf, otypes=[float]),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    both=np.logical_and,
    cast=lambda x, dtype: np.asarray(x).astype(dtype),
    const=lambda value, dtype: np.dtype(dtype).type(value),
    # NumPy evaluates both branches, so a guarded read must not fail.
    read=lambda array, indices: array[
        tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, array.shape, strict=True))
    ],
)

UNARY = [
    lambda xp, x: xp.exp(xp.sin(x)),
    lambda xp, x: xp.log(x * x + 0.5),
    lambda xp, x: xp.log1p(xp.abs(x)),
    lambda xp, x: xp.sqrt(x * x + 0.25),
    lambda xp, x: xp.cos(x),
    lambda xp, x: xp.tanh(x),
    lambda xp, x: xp.atan(x),
    lambda xp, x: xp.erf(x),
    lambda xp, x: xp.sigmoid(x) * x,
    lambda xp, x: xp.maximum(x, 0.125),
    lambda xp, x: x - xp.floor(x + 0.37),
    lambda xp, x: xp.where(x > 0.11, xp.sqrt(x), -x),
]
BINARY = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b * 0.5,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a / (b * b + 1),
    lambda xp, a, b: xp.maximum(a, b),
    lambda xp, a, b: xp.minimum(a, b),
    lambda xp, a, b: xp.power(xp.abs(a) + 0.5, xp.sin(b)),
    lambda xp, a, b: xp.atan2(a, b * b + 0.5),
    lambda xp, a, b: xp.where(a > 0.11, xp.log(a) * b, b),
]


@dataclass(frozen=True)
class Reducer:
    """`combine` joins two tuples of `identity`'s length. `lift` makes one from a value."""

    combine: Callable
    identity: tuple
    lift: Callable = lambda xp, x: (x,)


def _larger_with_payload(xp, a, b):
    return tuple(xp.where(a[0] >= b[0], x, y) for x, y in zip(a, b, strict=True))


SUM = Reducer(lambda xp, a, b: (a[0] + b[0],), (0,))
REDUCERS = [
    *[SUM] * 6,
    Reducer(lambda xp, a, b: (xp.maximum(a[0], b[0]),), (-math.inf,)),
    Reducer(lambda xp, a, b: (xp.minimum(a[0], b[0]),), (math.inf,)),
    Reducer(lambda xp, a, b: (a[0] * b[0],), (1,), lambda xp, x: (xp.maximum(xp.sin(x) + 0.9, 0),)),
    Reducer(lambda xp, a, b: (a[0] + b[0], a[1] + b[1]), (0, 0), lambda xp, x: (x, x * x)),
    Reducer(
        lambda xp, a, b: (a[0] + b[0] - a[0] * b[0],), (0,), lambda xp, x: (xp.sigmoid(x) / 4,)
    ),
    Reducer(_larger_with_payload, (-math.inf, 0), lambda xp, x: (x, xp.cos(x))),
]


@dataclass(frozen=True)
class Program:
    inputs: list
    """Placeholders, float and integer."""
    output: te.Tensor
    arrays: list
    """A valid value for each input."""
    reference: Callable
    """The output for given arrays, computed by NumPy in float64. `each` may change every tensor."""

    @property
    def float_inputs(self):
        return [tensor for tensor in self.inputs if "float" in str(tensor.dtype)]

    def __repr__(self):
        return f"\n{adjoint.equations(self.output)}\n"


def programs(dtype="float64", longest_axis=6):
    """A Hypothesis strategy for programs of one to four stages."""
    return st.randoms(use_true_random=True).map(lambda r: random_program(r, dtype, longest_axis))


def random_program(
    random, dtype="float64", longest_axis=6, externs=False, scans=False, sparse=False
):
    builder = _Builder(random, dtype, longest_axis)
    count = random.randint(1, 4 - 2 * (scans or sparse))
    for n in range(count):
        if scans and (n == 0 or builder.chance(0.3)):
            builder.add_scan()
        if sparse and (n == 0 or builder.chance(0.3)):
            random.choice(
                [builder.add_masked_chain] * 3 + [builder.add_ragged] * 2 + [builder.add_top_k]
            )()
        if not (scans or sparse) or builder.chance(0.7 - 0.3 * sparse):
            builder.add_stage()
        while externs and builder.shapes[-1] and builder.chance(0.3):
            builder.add_extern()
    return builder.program()


@dataclass(frozen=True)
class _Index:
    """at(xp, tensors, axes) lies in [low, high]."""

    at: Callable
    low: int
    high: int

    def then(self, function, low, high):
        return _Index(lambda xp, t, axes: function(xp, self.at(xp, t, axes)), low, high)


class _Builder:
    """Expressions are functions of (xp, tensors, axes), which run on TE and on NumPy alike."""

    def __init__(self, random, dtype, longest_axis):
        self.random, self.dtype, self.longest_axis = random, dtype, longest_axis
        self.rng = np.random.default_rng(random.randrange(2**32))
        self.tensors, self.shapes, self.readable = [], [], []
        self.arrays, self.recipes = {}, {}
        self.unread = None

    def program(self):
        def reference(*arrays, each=lambda array: array):
            values = dict(zip(self.arrays, arrays, strict=True))
            values |= {
                n: each(a.astype(np.float64)) for n, a in values.items() if a.dtype.kind != "i"
            }
            with np.errstate(all="ignore"):
                for n, recipe in self.recipes.items():
                    stage = np.broadcast_to(recipe(values), self.shapes[n])
                    values[n] = np.asarray(each(stage.astype(np.float64)))
            return values[len(self.tensors) - 1]

        inputs = [self.tensors[n] for n in self.arrays]
        return Program(inputs, self.tensors[-1], list(self.arrays.values()), reference)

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

    def add_stage(self):
        shape = self.extents(0, 3)
        number = (
            self.reduction(shape) if self.chance(0.55) else self.pointwise(shape, self.value(shape))
        )
        if self.chance(0.1):
            number = self.branch_across_stages(number)
        self.readable.append(number)
        self.unread = number

    def add_scan(self):
        """One or two states. Each step shrinks what it carries, so rounding does not build up."""
        random, first = self.random, self.random.choice([1, 1, 1, 2, 3])
        shape = first + random.choice([0, 1, 2, 3, 7, 20, 37]), *self.extents(0, 2)
        starts, terms = (
            [self.pointwise(rows, self.value(rows, 1)) for _ in range(count)]
            for count in [random.randint(1, 2)]
            for rows in ((first, *shape[1:]), shape)
        )
        dtype = str(self.tensors[starts[0]].dtype)
        states = [self.add(te.placeholder(shape, dtype, "state"), shape) for _ in starts]
        outer = set(self.recipes)
        updates = [self.scan_update(states, first, term) for term in terms]
        body = {n: self.recipes.pop(n) for n in list(self.recipes) if n not in outer}
        parts = ([self.tensors[n].astype(dtype) for n in ns] for ns in (starts, updates))
        results = te.scan(*parts, [self.tensors[n] for n in states])

        def recipe(values, which):
            values = values | {n: np.zeros(shape) for n in states}
            for state, start in zip(states, starts, strict=True):
                values[state][:first] = values[start]
            for t in range(first, shape[0]):
                for n, stage in body.items():
                    values[n] = np.broadcast_to(stage(values), shape)
                for state, update in zip(states, updates, strict=True):
                    values[state][t] = values[update][t]
            return values[states[which]]

        for which, result in enumerate(results if len(states) > 1 else [results]):
            self.unread = self.add(result, shape)
            self.recipes[self.unread] = functools.partial(recipe, which=which)
            self.readable.append(self.unread)

    def scan_update(self, states, first, term):
        random, shape = self.random, self.shapes[states[0]]

        def earlier(extents):
            state, lag = random.choice(states), random.randint(1, first)
            others = [
                _Index(lambda xp, t, i, n=n: i[n], 0, size - 1)
                if self.chance(0.7)
                else self.fit(self.index(extents), size)
                for n, size in enumerate(shape[1:], 1)
            ]
            step = _Index(lambda xp, t, i: i[0] - lag, 0, shape[0] - 1)
            return self.guarded_read(state, [step, *others])

        a, b = earlier(shape), earlier(shape)
        if self.chance(0.4):
            count = random.randint(1, self.longest_axis)
            summed, k = earlier((*shape, count)), te.reduce_axis((0, count))

            def mean(xp, t, i):
                return xp.sin(summed(xp, t, i)) / count

            total = te.compute(shape, lambda *i: te.sum(mean(TE, self.tensors, (*i, k.var)), k))
            inner, points = self.add(total, shape), np.indices((*shape, count), sparse=True)
            self.recipes[inner] = lambda values: np.broadcast_to(
                mean(NUMPY, values, points), (*shape, count)
            ).sum(-1)
            b = lambda xp, t, i: xp.read(t[inner], i)  # noqa: E731
        step = random.choice(
            [
                lambda xp, a, b, x: a * xp.cos(x) * 0.5 + x,
                lambda xp, a, b, x: xp.tanh(a * 0.25 + x) - b * 0.25,
                lambda xp, a, b, x: xp.maximum(a * 0.5, x) + xp.sin(b) * 0.25,
            ]
        )
        return self.pointwise(
            shape, lambda xp, t, i: step(xp, a(xp, t, i), b(xp, t, i), xp.read(t[term], i))
        )

    def long_extents(self, count):
        return tuple(self.random.randint(12, 45) for _ in range(count))

    def finish(self, number):
        self.readable.append(number)
        self.unread = number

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

    def add_masked_chain(self):
        """Scores, a mask, perhaps a softmax, and a sum along one side."""
        random, (rows, columns) = self.random, self.long_extents(2)
        batch, (width,) = self.extents(0, 1), self.extents(1, 1)
        plane, mask = (*batch, rows, columns), self.mask(rows, columns)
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
        self.unread, value = None, self.value((*batch, width, summed), 1)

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

    def add_extern(self):
        """A scan or a scatter of the last stage, which keeps its shape."""
        random, x = self.random, self.unread
        shape = self.shapes[x]
        axis = random.randrange(len(shape))
        if self.chance(0.5):
            name = random.choice(["cumsum", "cumsum", "cumprod"])
            if name == "cumprod":
                x = self.pointwise(shape, lambda xp, t, i, x=x: xp.cos(xp.read(t[x], i)))
            result = getattr(topi, name)(self.tensors[x], axis)

            def recipe(values):
                return getattr(np, name)(values[x], axis)
        else:
            whole_rows, mode = self.chance(0.5), random.choice(["add", "update"])
            axis, count = 0 if whole_rows else axis, random.randint(1, self.longest_axis)
            moved = (*shape[:axis], count, *shape[axis + 1 :])
            ids = self.placeholder(
                self.rng.integers(0, shape[axis], (1, count) if whole_rows else moved)
            )
            self.unread = None
            new = self.pointwise(moved, self.value(moved, 1))
            operands = [self.tensors[n] for n in (x, ids, new)]
            result = (
                topi.scatter_nd(*operands, mode)
                if whole_rows
                else topi.scatter_elements(*operands, axis, mode)
            )

            def recipe(values):
                scattered = values[x].copy()
                for u in np.ndindex(moved):
                    at = (*u[:axis], values[ids][(0, u[0]) if whole_rows else u], *u[axis + 1 :])
                    scattered[at] = values[new][u] + (scattered[at] if mode == "add" else 0)
                return scattered

        self.unread = self.add(result, shape)
        self.recipes[self.unread] = recipe
        self.readable.append(self.unread)

    def pointwise(self, shape, value):
        name = f"t{len(self.tensors)}"
        number = self.add(te.compute(shape, lambda *i: value(TE, self.tensors, i), name), shape)
        self.recipes[number] = lambda values: value(NUMPY, values, np.indices(shape, sparse=True))
        return number

    def branch_across_stages(self, x):
        """A stage that is NaN in places, and a later one that does not take it there."""
        shape = self.shapes[x]
        logs = self.pointwise(shape, lambda xp, t, i: xp.log(xp.read(t[x], i)))
        scaled = self.pointwise(shape, lambda xp, t, i: xp.read(t[logs], i) * xp.read(t[x], i))
        return self.pointwise(
            shape,
            lambda xp, t, i: xp.where(
                xp.read(t[x], i) > 0.11, xp.read(t[scaled], i), xp.read(t[x], i)
            ),
        )

    def reduction(self, shape):
        random, box = self.random, self.extents(1, 2)
        reducer = random.choice(REDUCERS)
        value, part = self.value(shape + box), random.randrange(len(reducer.identity))
        may_be_empty = math.isfinite(reducer.identity[0])
        start = random.choice([0, 0, 0, -2, 3])
        init = self.initial_state(shape, reducer) if self.chance(0.1) else None
        where = self.condition(shape + box) if may_be_empty and self.chance(0.2) else None
        slack = 1 - may_be_empty * random.randint(0, 1) if shape and self.chance(0.15) else None
        length = 0 if may_be_empty and self.chance(0.02) else box[0]

        def first_extent(xp, i):
            return length if slack is None else xp.minimum(i[0] + slack, length)

        def identity(xp):
            return tuple(xp.const(number, self.dtype) for number in reducer.identity)

        def body(*i):
            ranges = [(start, start + first_extent(TE, i)), *((0, n) for n in box[1:])]
            ks = [te.reduce_axis(bounds, f"k{n}") for n, bounds in enumerate(ranges)]
            point = (*i, ks[0].var - start, *(k.var for k in ks[1:]))
            reduce = te.comm_reducer(
                lambda a, b: reducer.combine(TE, a, b), lambda *_: identity(TE)
            )
            return reduce(
                reducer.lift(TE, value(TE, self.tensors, point)),
                axis=ks,
                where=where(TE, self.tensors, point) if where else None,
                init=tuple(self.tensors[n](*i) for n in init) if init else None,
            )

        def recipe(values):
            points = np.indices(shape + box, sparse=True)
            lifted = reducer.lift(NUMPY, value(NUMPY, values, points))
            included = points[len(shape)] < first_extent(NUMPY, points)
            included = included & where(NUMPY, values, points) if where else included
            included, *lifted = (np.broadcast_to(a, shape + box) for a in (included, *lifted))
            state = [values[n] for n in init] if init else identity(NUMPY)
            for k in np.ndindex(box):
                joined = reducer.combine(NUMPY, state, [a[(..., *k)] for a in lifted])
                pairs = zip(joined, state, strict=True)
                state = [np.where(included[(..., *k)], new, old) for new, old in pairs]
            return state[part]

        outputs = te.compute(shape, body, f"t{len(self.tensors)}")
        number = self.add(outputs if isinstance(outputs, te.Tensor) else outputs[part], shape)
        self.recipes[number] = recipe
        return number

    def initial_state(self, shape, reducer):
        """Stages for init=, which TVM only accepts as plain reads."""
        read = self.read(shape)
        return [
            self.pointwise(shape, lambda xp, *at, n=n: reducer.lift(xp, read(xp, *at))[n])
            for n in range(len(reducer.identity))
        ]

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

        return _Index(at, sum(min(e, 0) for e in ends), sum(max(e, 0) for e in ends))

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
                return _Index(
                    lambda xp, t, i: xp.read(t[n], [index.at(xp, t, i) - index.low]), 0, c - 1
                )
            case "sum":
                other = self.index(extents)
                low, high = index.low + other.low, index.high + other.high
                return _Index(lambda *at: index.at(*at) + other.at(*at), low, high)
        return index

    def reshaped(self, extents, shape):
        def digit(n):
            def at(xp, t, axes):
                steps = zip(axes, extents, strict=True)
                flat = functools.reduce(lambda offset, step: offset * step[1] + step[0], steps, 0)
                return flat // math.prod(shape[n + 1 :]) % shape[n]

            return _Index(at, 0, shape[n] - 1)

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
