"""Scans as users write them, each with a PyTorch twin that loops in Python."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tvm import te, topi

import adjoint


class Case(NamedTuple):
    formula: Callable
    twin: Callable
    shapes: list
    """An entry that is an array is an integer input."""

    def placeholders(self, dtype="float64"):
        return [
            te.placeholder(s.shape, "int64", f"x{n}")
            if isinstance(s, np.ndarray)
            else te.placeholder(s, dtype, f"x{n}")
            for n, s in enumerate(self.shapes)
        ]

    def arrays(self, dtype="float64", seed=0):
        rng = np.random.default_rng(seed)
        return [
            s if isinstance(s, np.ndarray) else np.asarray(rng.uniform(-1, 1, s), dtype)
            for s in self.shapes
        ]


def state_like(x, name="s"):
    return te.placeholder(x.shape, x.dtype, name)


def first_rows(x, count=1):
    return te.compute((count, *x.shape[1:]), lambda *i: x(*i), "init")


def matmul(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k), "dot")


def looped(step, rows, count):
    rows = list(rows)
    for t in range(len(rows), count):
        rows.append(step(rows, t))
    return torch.stack(rows)


def affine(a, x):
    s = state_like(x)
    update = te.compute(x.shape, lambda t, i: s[t - 1, i] * a[t, i] + x[t, i], "update")
    return te.scan(first_rows(x), update, s)


def two_steps_back(x, c):
    s, n = state_like(x), x.shape[1]

    def leap(t, i):
        around = adjoint.or_zero(s[t - 1, i - 1]) + adjoint.or_zero(s[t - 1, i + 1])
        return te.tanh(c[i] * around) - s[t - 2, i] * x[t, n - 1 - i]

    return te.scan(first_rows(x, 2), te.compute(x.shape, leap, "leap"), s)


def two_steps_back_twin(x, c):
    def leap(s, t):
        padded = torch.nn.functional.pad(s[t - 1], (1, 1))
        return (c * (padded[:-2] + padded[2:])).tanh() - s[t - 2] * x[t].flip(0)

    return looped(leap, x[:2], len(x))


def autoregressive(x, w):
    s, k = state_like(x), te.reduce_axis((0, 3), "k")
    past = te.compute(x.shape, lambda t, i: te.sum(s[t - 1 - k, i] * w[k], k), "past")
    return te.scan(first_rows(x, 3), topi.tanh(past + x), s)


def stage_read_at_two_steps(x):
    s = state_like(x)
    waves = te.compute(x.shape[::-1], lambda i, t: te.sin(s[t, i]), "waves")
    update = te.compute(x.shape, lambda t, i: waves[i, t - 1] * waves[i, t - 2] + x[t, i])
    return te.scan(first_rows(x, 2), update, s)


def guarded_start(x):
    s = state_like(x)
    update = te.compute(x.shape, lambda t, i: adjoint.or_zero(s[t - 2, i]) * x[t, i] + s[t - 1, i])
    return te.scan(first_rows(x), update, s)


def two_states(x):
    p, q = state_like(x, "p"), state_like(x, "q")
    next_q = te.compute(x.shape, lambda t, i: q[t - 1, i] - te.sin(p[t - 1, i]) * x[t, i])
    next_p = te.compute(x.shape, lambda t, i: p[t - 1, i] + next_q[t, i] / 2)
    p, q = te.scan([first_rows(x), first_rows(x * 2)], [next_p, next_q], [p, q])
    return p * q


def two_states_twin(x):
    p, q, products = x[0], 2 * x[0], [2 * x[0] * x[0]]
    for row in x[1:]:
        q = q - p.sin() * row
        p = p + q / 2
        products.append(p * q)
    return torch.stack(products)


def cell(h, x, w, reverse=False):
    def step(h, x):
        gate = topi.sigmoid(matmul(h, w) + x)
        h = topi.tanh(matmul(gate * h, w)) + gate
        return h, (h, gate)

    last, (hs, gates) = adjoint.scan(step, h, x, reverse=reverse)
    return hs * gates + last


def cell_twin(h, x, w):
    rows = []
    for row in x:
        gate = (h @ w + row).sigmoid()
        h = ((gate * h) @ w).tanh() + gate
        rows.append(h * gate)
    return torch.stack(rows) + h


def normalised(h, x):
    return adjoint.scan(lambda h, x: (topi.nn.softmax(h * x + h), None), h, x)[0]


def normalised_twin(h, x):
    for row in x:
        h = (h * row + h).softmax(-1)
    return h


def passing_messages(h, w, sources):
    def step(h, _, t):
        moved = te.compute(h.shape, lambda i, d: h[sources[i], d] * w[t, i])
        return topi.tanh(moved + h), None

    return adjoint.scan(step, h, length=w.shape[0], index=True)[0]


def passing_messages_twin(h, w, sources):
    for row in w:
        h = (h[sources] * row[:, None] + h).tanh()
    return h


def selective(u, a, b):
    def step(h, rows):
        u, b = rows
        h = te.compute(
            h.shape, lambda d, n: te.exp(-u[d] * u[d] - a[d, n] * a[d, n]) * h[d, n] + u[d] * b[n]
        )
        return h, topi.sum(h * b, 1)

    return adjoint.scan(step, topi.full(a.shape, a.dtype, 0.0), (u, b))[1]


def selective_twin(u, a, b):
    h, rows = 0, []
    for u_t, b_t in zip(u[..., None], b, strict=True):
        h = (-u_t * u_t - a * a).exp() * h + u_t * b_t
        rows.append((h * b_t).sum(1))
    return torch.stack(rows)


def lstm(x, wi, wh):
    return topi.nn.lstm(x, wi, wh)[0]


def lstm_twin(x, wi, wh):
    h = c = x.new_zeros(x.shape[1], wh.shape[1])
    rows = []
    for row in x:
        i, f, g, o = (row @ wi.T + h @ wh.T).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        rows.append(h := o.sigmoid() * c.tanh())
    return torch.stack(rows)


def affine_twin(a, x):
    return looped(lambda s, t: s[t - 1] * a[t] + x[t], x[:1], len(x))


CASES = {
    "affine": Case(affine, affine_twin, [(7, 5), (7, 5)]),
    "one_step": Case(affine, affine_twin, [(2, 3), (2, 3)]),
    "no_step": Case(affine, lambda a, x: x + 0 * a, [(1, 3), (1, 3)]),
    "two_steps_back": Case(two_steps_back, two_steps_back_twin, [(8, 11), (11,)]),
    "autoregressive": Case(
        autoregressive,
        lambda x, w: looped(
            lambda s, t: (sum(s[t - 1 - k] * w[k] for k in range(3)) + x[t]).tanh(), x[:3], len(x)
        ),
        [(9, 4), (3,)],
    ),
    "stage_read_at_two_steps": Case(
        stage_read_at_two_steps,
        lambda x: looped(lambda s, t: s[t - 1].sin() * s[t - 2].sin() + x[t], x[:2], len(x)),
        [(6, 3)],
    ),
    "guarded_start": Case(
        guarded_start,
        lambda x: looped(lambda s, t: (s[t - 2] if t > 1 else 0) * x[t] + s[t - 1], x[:1], len(x)),
        [(6, 3)],
    ),
    "two_states": Case(two_states, two_states_twin, [(6, 9)]),
    "cell": Case(cell, cell_twin, [(3, 6), (5, 3, 6), (6, 6)]),
    "cell_in_reverse": Case(
        lambda *args: cell(*args, reverse=True),
        lambda h, x, w: cell_twin(h, x.flip(0), w).flip(0),
        [(2, 5), (4, 2, 5), (5, 5)],
    ),
    "cell_of_one_step": Case(cell, cell_twin, [(2, 3), (1, 2, 3), (3, 3)]),
    "normalised": Case(normalised, normalised_twin, [(3, 10), (4, 3, 10)]),
    "passing_messages": Case(
        passing_messages,
        passing_messages_twin,
        [(9, 3), (4, 9), np.array([3, 3, 0, 8, 1, 1, 1, 7, 2])],
    ),
    "selective": Case(selective, selective_twin, [(11, 6), (6, 9), (11, 9)]),
    "scans_in_a_row": Case(
        lambda a, x: affine(a, topi.flip(affine(x, a), 0)),
        lambda a, x: affine_twin(a, affine_twin(x, a).flip(0)),
        [(5, 4), (5, 4)],
    ),
    "lstm": Case(lstm, lstm_twin, [(4, 2, 3), (20, 3), (20, 5)]),
    "cummax": Case(lambda x: adjoint.cummax(x, 1), lambda x: x.cummax(1)[0], [(3, 9, 2)]),
    "logcumsumexp": Case(
        lambda x: adjoint.logcumsumexp(x * 30, -1), lambda x: (30 * x).logcumsumexp(-1), [(3, 9)]
    ),
    "scalar": Case(
        lambda x: adjoint.scan(lambda s, x: (topi.sin(s) + x, s), topi.sum(x), x)[1],
        lambda x: looped(lambda s, t: s[t - 1].sin() + x[t - 1], [x.sum()], len(x)),
        [(6,)],
    ),
}
ONLY_FLOAT32 = {"lstm"}  # topi makes its states so


def derivatives(case, dtype, order):
    """The arguments and results of a program with `order` levels of gradients, arrays for those
    arguments, and PyTorch's results in float64."""
    inputs, arrays, rng = case.placeholders(dtype), case.arrays(dtype), np.random.default_rng(1)
    tensors = [torch.tensor(a.astype("f8") if a.dtype.kind != "i" else a) for a in arrays]
    floats = [n for n, tensor in enumerate(tensors) if tensor.is_floating_point()]
    leaves = [tensors[n].requires_grad_() for n in floats]
    ours, theirs = [case.formula(*inputs)], [case.twin(*tensors)]
    results, expected = list(ours), list(theirs)
    for _ in range(order):
        heads = [te.placeholder(y.shape, y.dtype, "head") for y in ours]
        values = [np.asarray(rng.standard_normal(tuple(y.shape)), dtype) for y in theirs]
        ours = list(adjoint.differentiate(ours, [inputs[n] for n in floats], heads))
        loss = sum(
            (y * torch.tensor(v.astype("f8"))).sum() for y, v in zip(theirs, values, strict=True)
        )
        loss = loss + 0 * sum(leaf.sum() for leaf in leaves)
        theirs = torch.autograd.grad(loss, leaves, create_graph=True)
        inputs, arrays = inputs + heads, arrays + values
        results, expected = results + ours, expected + list(theirs)
    return inputs, results, arrays, [y.detach().numpy() for y in expected]


TIME_AXES = {
    "selective": {0: 0, 2: 0},
    "cell": {1: 0},
    "affine": {0: 0, 1: 0},
    "logcumsumexp": {0: 1},
}
"""{input: its axis of time}, where that is not just the first of the first."""


def longer(name, steps=37):
    case, timed = CASES[name], TIME_AXES.get(name, {0: 0})
    shapes = [
        tuple(steps if timed.get(n) == dim else size for dim, size in enumerate(shape))
        for n, shape in enumerate(case.shapes)
    ]
    return case._replace(shapes=shapes)


ASSOCIATIVE = {
    "affine": lambda n: longer("affine", n),
    "cumsum": lambda n: Case(
        lambda x: topi.cumsum(topi.tanh(x), 1), lambda x: x.tanh().cumsum(1), [(3, n)]
    ),
    "cumprod": lambda n: Case(
        lambda x: topi.cumprod(x / 50 + 1, 0), lambda x: (x / 50 + 1).cumprod(0), [(n, 9)]
    ),
    "cummax": lambda n: Case(lambda x: adjoint.cummax(x), lambda x: x.cummax(0)[0], [(n,)]),
}
