"""Random pointwise stages, reductions and externs."""

import math

import numpy as np
from tvm import te, topi

from random_programs.expressions import Expressions, Index
from random_programs.functions import NUMPY, REDUCERS, TE


class Stages(Expressions):
    def add_stage(self):
        shape = self.extents(0, 3)
        number = (
            self.reduction(shape) if self.chance(0.55) else self.pointwise(shape, self.value(shape))
        )
        if self.chance(0.1):
            number = self.branch_across_stages(number)
        self.readable.append(number)
        self.unread = number

    def finish(self, number):
        self.readable.append(number)
        self.unread = number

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

    def add_stencil(self):
        """A costly function of neighbours, at two points. Reads may pass the ends."""
        shape, power = self.extents(1, 3), self.random.randint(-10, 10) / 4
        axis, (first, apart) = self.random.randrange(len(shape)), self.random.choices([1, 2], k=2)
        margin = self.random.choice([0, first + apart, first + apart])
        wider = (*shape[:axis], shape[axis] + margin, *shape[axis + 1 :])
        x = self.pointwise(wider, self.value(wider, 1))

        def shifted(by):
            shifts = [by * (n == axis) for n in range(len(shape))]
            indices = [
                Index(lambda xp, t, i, n=n, s=s: i[n] + s, s, shape[n] - 1 + s)
                for n, s in enumerate(shifts)
            ]
            return self.guarded_read(x, indices)

        def flux(by, xp, *at):
            step = xp.sin(shifted(by + apart)(xp, *at) - shifted(by)(xp, *at))
            return xp.power(step * step + 0.75, power)

        self.finish(self.pointwise(shape, lambda *at: flux(first, *at) - flux(0, *at)))
