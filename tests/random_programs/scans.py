"""Random recurrences."""

import functools

import numpy as np
from tvm import te

from random_programs.expressions import Index
from random_programs.functions import NUMPY, TE
from random_programs.stages import Stages


class Scans(Stages):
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
                Index(lambda xp, t, i, n=n: i[n], 0, size - 1)
                if self.chance(0.7)
                else self.fit(self.index(extents), size)
                for n, size in enumerate(shape[1:], 1)
            ]
            step = Index(lambda xp, t, i: i[0] - lag, 0, shape[0] - 1)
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
