"""What random programs compute with, in TE and in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from tvm import te, tirx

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
