"""Collects trials for the shipped cost model within a time limit, then retrains it.

It tunes the training steps of the operators below, at random sizes. None of them is a benchmark
workload. A later run adds to the same log.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm import te, topi

import tuner
from schedules import Machine

Operator = Callable[..., te.Tensor]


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


def operators(rng: random.Random) -> dict[str, tuple[Operator, list[tuple[int, ...]]]]:
    """Each with input shapes, from sizes that are small (s), medium (m) and large (w)."""
    s, s2 = rng.choices([8, 12, 16, 24, 32, 48], k=2)
    m, m2, m3 = rng.choices([64, 96, 100, 128, 192, 250, 256, 384], k=3)
    w, w2 = rng.choices([512, 640, 768, 1000, 1536, 2048], k=2)
    side, taps = rng.choice([14, 20, 32, 40]), rng.choice([3, 5, 9])
    return {
        "dense": (topi.nn.dense, [(w, m), (2 * m2, m)]),
        "squared_distance": (pairwise(lambda a, b: (a - b) * (a - b)), [(m, m2), (m3, m2)]),
        "conv5x5": (
            lambda x, k: topi.nn.conv2d_nchw(x, k, 1, 2, 1),
            [(4, s, side, side), (s2, s, 5, 5)],
        ),
        "softmax": (topi.nn.softmax, [(w, w2)]),
        "per_channel_filter": (per_channel_filter, [(s, m, w), (m, taps)]),
        "soft_overlap": (pairwise(lambda a, b: te.sigmoid(a * b)), [(m, 2 * s), (m2, 2 * s)]),
        "batch_matmul": (topi.nn.batch_matmul, [(s, m, m2), (s, m3, m2)]),
        "rms_norm": (lambda x, g: topi.nn.rms_norm(x, g, [1]), [(w, w2), (w2,)]),
        "strided_conv1d": (
            lambda x, k: topi.nn.conv1d_ncw(x, k, 2, 1),
            [(8, s, w), (2 * s2, s, taps)],
        ),
        "max_product": (pairwise(lambda a, b: a * b, te.max), [(m, m2), (m3, m2)]),
        "gelu": (gelu, [(w, w2), (w2,)]),
        "local_products": (local_products, [(8, 2 * s, w)] * 2),
        "average_pool": (
            lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "avg"),
            [(8, s, 2 * side, 2 * side)],
        ),
        "conv_channels_last": (
            lambda x, k: topi.nn.conv2d_nhwc(x, k, 1, 1, 1),
            [(4, side, side, 2 * s), (3, 3, 2 * s, 2 * s2)],
        ),
        "instance_norm": (
            lambda x, g, b: topi.nn.instance_norm(x, g, b, 1, [2, 3]),
            [(8, m, side, side), (m,), (m,)],
        ),
        "interpolate": (interpolate, [(16 * w,), (w2, 2 * s)]),
        "transposed_conv1d": (
            lambda x, k: topi.nn.conv1d_transpose_ncw(x, k, 2, 1, "float32", 0),
            [(8, 2 * s, m), (2 * s, 2 * s2, taps)],
        ),
    }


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
        table = list(operators(random.Random(turn)).items())
        name, (operator, shapes) = table[turn % len(table)]
        inputs = [te.placeholder(shape) for shape in shapes]
        step = tuner.training_step(inputs, operator(*inputs))
        turn += 1
        try:
            kernel = tuner.tune(
                *step,
                args.target,
                trials=args.trials,
                seconds=left,
                log=args.log,
                seed=turn,
                explore=0.5,
            )
        except tuner.TuningError as error:
            print(name, shapes, error, file=sys.stderr)
        else:
            outcome = kernel.tuning
            print(name, shapes, outcome.trials, "trials", dict(outcome.failures), flush=True)
    print("trained on", tuner.train_model(args.log, Machine.of(args.target).kind), "trials")


if __name__ == "__main__":
    main()
