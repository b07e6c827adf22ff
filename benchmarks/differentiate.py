"""Times `adjoint.differentiate` itself: on each workload, on ResNet-18 and on long chains.

    python benchmarks/differentiate.py

Each figure is the median of three calls, each on a newly built graph. Exits with an error if a
target is missed.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from tvm import te, topi
from workloads import WORKLOADS, Workload

import adjoint
from adjoint.ir.tvm.walks import producers_first

WORKLOAD_TARGET_MS = 100
RESNET_TARGET_MS = 2000
CHAIN_LENGTHS = (500, 5000)
MOST_GROWTH_PER_STAGE = 1.5


def forward_of(workload: Workload) -> te.Tensor:
    return workload.step()[1][0]


def resnet18(batch: int = 32) -> te.Tensor:
    def convolve(x: te.Tensor, channels: int, size: int, stride: int) -> te.Tensor:
        weight = te.placeholder((channels, x.shape[1], size, size), name="weight")
        gamma, beta = (te.placeholder((channels,), name=name) for name in ("gamma", "beta"))
        y = topi.nn.conv2d(x, weight, stride, size // 2, 1)
        return topi.nn.batch_norm(y, gamma, beta, beta, gamma, training=True)[0]

    x = topi.nn.relu(convolve(te.placeholder((batch, 3, 224, 224), name="images"), 64, 7, 2))
    x = topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max")
    for channels, first_stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        for stride in (first_stride, 1):
            shortcut = x if stride == 1 else convolve(x, channels, 1, stride)
            y = topi.nn.relu(convolve(x, channels, 3, stride))
            x = topi.nn.relu(convolve(y, channels, 3, 1) + shortcut)
    features = topi.nn.flatten(topi.nn.global_pool(x, "avg"))
    logits = topi.nn.dense(features, te.placeholder((1000, 512)), te.placeholder((1000,)))
    return topi.nn.log_softmax(logits)


def chain(length: int) -> te.Tensor:
    y = te.placeholder((64,))
    for _ in range(length):
        y = topi.sin(y)
    return y


def median_ms(build: Callable[[], te.Tensor]) -> float:
    times = []
    for _ in range(3):
        output = build()
        ops = producers_first([output])
        inputs = [op.output(0) for op in ops if isinstance(op, te.PlaceholderOp)]
        head = te.placeholder(output.shape, output.dtype)
        start = time.perf_counter()
        adjoint.differentiate(output, inputs, head)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    cases = [(name, partial(forward_of, w), WORKLOAD_TARGET_MS) for name, w in WORKLOADS.items()]
    missed = []
    for name, build, target in [*cases, ("resnet18", resnet18, RESNET_TARGET_MS)]:
        elapsed = median_ms(build)
        print(f"{name:<20}{elapsed:8.1f} ms")
        missed += [name] if elapsed > target else []
    per_stage = []
    for length in CHAIN_LENGTHS:
        elapsed = median_ms(partial(chain, length))
        print(f"{f'chain of {length}':<20}{elapsed:8.1f} ms")
        per_stage.append(elapsed / length)
    missed += ["linear growth"] if per_stage[-1] > MOST_GROWTH_PER_STAGE * per_stage[0] else []
    if missed:
        sys.exit(f"missed the target for: {', '.join(missed)}")


if __name__ == "__main__":
    main()
