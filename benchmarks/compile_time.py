"""Seconds from tensor expressions to callable code, cold and from the cache.

It times each workload, a ResNet-18 step, and programs that grow in stages or in arguments.
"""

import os
import tempfile
import time
from collections.abc import Callable

from differentiate import resnet18
from generated import Graph
from tvm import te, topi
from workloads import WORKLOADS

import tuner
from adjoint.ir.tvm.walks import producers_first


def step_of(output: te.Tensor) -> Graph:
    leaves = (op for op in producers_first([output]) if isinstance(op, te.PlaceholderOp))
    return tuner.training_step([op.output(0) for op in leaves], output)


def layers(count: int) -> te.Tensor:
    """Each has its own width, so that no two kernels are the same."""
    y = te.placeholder((64, 32))
    for n in range(count):
        y = topi.tanh(topi.nn.dense(y, te.placeholder((33 + n, y.shape[1]))))
    return y


def terms(count: int) -> te.Tensor:
    y = te.placeholder((256,))
    for _ in range(count):
        y = topi.sin(y) + te.placeholder((256,))
    return y


def seconds_to_compile(step: Graph) -> float:
    start = time.perf_counter()
    assert tuner.compile(*step).function  # machine code is made on first use
    return time.perf_counter() - start


def main() -> None:
    steps: dict[str, Callable[[], Graph]] = {name: w.step for name, w in WORKLOADS.items()}
    steps["resnet18"] = lambda: step_of(resnet18())
    steps |= {f"{n} layers": lambda n=n: step_of(layers(n)) for n in (4, 40)}
    steps |= {f"{n} arguments": lambda n=n: step_of(terms(n // 2)) for n in (100, 1000)}
    with tempfile.TemporaryDirectory() as os.environ["TE_ADJOINT_CACHE"]:
        for name, step in steps.items():
            cold, cached = seconds_to_compile(step()), seconds_to_compile(step())
            print(f"{name:16} {cold:.2f} s, then {cached:.2f} s", flush=True)


if __name__ == "__main__":
    main()
