"""Collects trials for the shipped cost model within a time limit, then retrains it.

It tunes the training steps of the operators below, at random sizes. None of them is a benchmark
workload. A later run adds to the same log.
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm import te, topi

import tuner
from schedules import Machine

Operator = Callable[..., te.Tensor]

_SCALES = {"llvm": 1, "cuda": 6}


def pairwise(term: Callable[[Any, Any], Any], reducer: Any = te.sum) -> Operator:
    def operator(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, a.shape[1]), "k")
        return te.compute(
            (a.shape[0], b.shape[0]), lambda i, j: reducer(term(a[i, k], b[j, k]), axis=k)
        )

    return operator


def gelu(x: te.Tensor, bias: te.Tensor) -> te.Tensor:
    return te.compute(
        x.shape, lambda i, j: (x[i, j] + bias[j]) * (1 + te.erf((x[i, j] + bias[j]) * 0.7071))
    )


def per_channel_filter(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    (n, c, length), k = x.shape, te.reduce_axis((0, w.shape[1]), "k")
    shape = n, c, length - w.shape[1] + 1
    return te.compute(shape, lambda n, c, t: te.sum(x[n, c, t + k] * w[c, k], axis=k))


def local_products(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    (n, _, length), k = a.shape, te.reduce_axis((0, a.shape[1]), "k")
    return te.compute(
        (n, 9, length - 8), lambda n, d, t: te.sum(a[n, k, t] * b[n, k, t + d], axis=k)
    )


def interpolate(x: te.Tensor, table: te.Tensor) -> te.Tensor:
    at = topi.sigmoid(x) * float(int(table.shape[0]) - 2)

    def element(i: Any, j: Any) -> Any:
        row, weight = te.floor(at[i]).astype("int32"), at[i] - te.floor(at[i])
        return table[row, j] * (1 - weight) + table[row + 1, j] * weight

    return te.compute((x.shape[0], table.shape[1]), element)


def operators(rng: random.Random, scale: int) -> dict[str, tuple[Operator, list[tuple[int, ...]]]]:
    """Each with input shapes, from sizes that are small (s), medium (m) and large (w).

    The data grows at least as the square of `scale`.
    """
    s, s2 = rng.choices([8, 12, 16, 24, 32, 48], k=2)
    m, m2, m3 = rng.choices([64, 96, 100, 128, 192, 250, 256, 384], k=3)
    w, w2 = rng.choices([512, 640, 768, 1000, 1536, 2048], k=2)
    side, taps = rng.choice([14, 20, 32, 40]), rng.choice([3, 5, 9])
    square = scale**2
    c, c2 = (min(scale, 4) * n for n in (s, s2))  # channels
    return {
        "dense": (topi.nn.dense, [(scale * w, scale * m), (2 * scale * m2, scale * m)]),
        "squared_distance": (
            pairwise(lambda a, b: (a - b) * (a - b)),
            [(square * m, m2), (scale * m3, m2)],
        ),
        "conv5x5": (
            lambda x, k: topi.nn.conv2d_nchw(x, k, 1, 2, 1),
            [(4 * square, c, side, side), (c2, c, 5, 5)],
        ),
        "softmax": (topi.nn.softmax, [(scale * w, scale * w2)]),
        "per_channel_filter": (per_channel_filter, [(scale * s, m, scale * w), (m, taps)]),
        "soft_overlap": (
            pairwise(lambda a, b: te.sigmoid(a * b)),
            [(square * m, 2 * s), (scale * m2, 2 * s)],
        ),
        "batch_matmul": (topi.nn.batch_matmul, [(scale * s, scale * m, m2), (scale * s, m3, m2)]),
        "rms_norm": (lambda x, g: topi.nn.rms_norm(x, g, [1]), [(square * w, w2), (w2,)]),
        "strided_conv1d": (
            lambda x, k: topi.nn.conv1d_ncw(x, k, 2, 1),
            [(8 * square, c, w), (2 * c2, c, taps)],
        ),
        "max_product": (pairwise(lambda a, b: a * b, te.max), [(square * m, m2), (scale * m3, m2)]),
        "gelu": (gelu, [(scale * w, scale * w2), (scale * w2,)]),
        "local_products": (local_products, [(8 * square, 2 * s, w)] * 2),
        "average_pool": (
            lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "avg"),
            [(8 * square, s, 2 * side, 2 * side)],
        ),
        "conv_channels_last": (
            lambda x, k: topi.nn.conv2d_nhwc(x, k, 1, 1, 1),
            [(4 * square, side, side, 2 * s), (3, 3, 2 * s, 2 * c2)],
        ),
        "instance_norm": (
            lambda x, g, b: topi.nn.instance_norm(x, g, b, 1, [2, 3]),
            [(8 * square, m, side, side), (m,), (m,)],
        ),
        "interpolate": (interpolate, [(16 * square * w,), (scale * w2, 2 * s)]),
        "transposed_conv1d": (
            lambda x, k: topi.nn.conv1d_transpose_ncw(x, k, 2, 1, "float32", 0),
            [(8 * square, 2 * c, m), (2 * c, 2 * c2, taps)],
        ),
    }


def collect(turn: int, target: str, log: Path, **budget: Any) -> str:
    """Tunes the operator and the sizes of one turn, and says how it went."""
    table = list(operators(random.Random(turn), _SCALES[target]).items())
    name, (operator, shapes) = table[turn % len(table)]
    inputs = [te.placeholder(shape) for shape in shapes]
    step = tuner.training_step(inputs, operator(*inputs))
    try:
        outcome = tuner.tune(*step, target, log=log, seed=turn, explore=0.5, **budget).tuning
    except tuner.TuningError as error:
        return f"{name} {shapes} {error}"
    return f"{name} {shapes} {outcome.trials} trials {dict(outcome.failures)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--trials", type=int, default=60, help="for each program")
    parser.add_argument("--target", default="llvm", choices=["llvm", "cuda"])
    parser.add_argument("--log", type=Path, default=Path("build/training.jsonl"))
    args = parser.parse_args()
    end = time.monotonic() + args.seconds
    turn = len(tuner.summarize(args.log)) if args.log.exists() else 0
    while (left := end - time.monotonic()) > 8:
        print(collect(turn, args.target, args.log, trials=args.trials, seconds=left), flush=True)
        turn += 1
    print("trained on", tuner.train_model(args.log, Machine.of(args.target).kind), "trials")


if __name__ == "__main__":
    main()
