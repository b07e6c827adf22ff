"""Our operators inside PyTorch: a whole training loop, and the overhead of a tiny call."""

import argparse
import functools
import statistics
from collections.abc import Callable, Mapping
from unittest import mock

import torch
from sides import median_seconds
from torch import Tensor, nn
from torch.nn import functional
from torch_forms import FORMS, Form
from tvm import te

import tuner
from tuner.cli.examples import l1_distance

BATCH, FEATURES, CENTRES = 256, 128, 256
_ROUNDS = 3


def training_step(distance: Form) -> Callable[[], None]:
    """Dense layers around an L1 distance to learned centres, with a loss and an optimizer."""
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, FEATURES))
    decoder = nn.Sequential(nn.LayerNorm(CENTRES), nn.Linear(CENTRES, 10))
    centres = nn.Parameter(torch.randn(CENTRES, FEATURES))
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters(), centres], lr=1e-3)
    x, labels = torch.randn(BATCH, 256), torch.randint(10, [BATCH])

    def step() -> None:
        optimizer.zero_grad()
        logits = decoder(distance(encoder(x), centres))
        torch.autograd.backward(functional.cross_entropy(logits, labels))
        optimizer.step()

    step()
    return step


def training_steps(compiled: bool) -> dict[str, Callable[[], None]]:
    steps = {"ours": training_step(tuner.pytorch.op(l1_distance))}
    with mock.patch("tuner.pytorch.kernels.on_pytorch_threads", lambda kernel: kernel):
        steps["ours, left on TVM's threads"] = training_step(tuner.pytorch.op(l1_distance))
    broadcast, cdist = FORMS["l1_distance"]
    steps["PyTorch, torch.cdist"] = training_step(cdist)
    if compiled:
        steps["PyTorch, compiled layer"] = training_step(torch.compile(broadcast, dynamic=False))
    return steps


def tiny_calls() -> dict[str, Callable[[], object]]:
    @torch.library.custom_op("benchmarks::product", mutates_args=())
    def bare(a: Tensor, b: Tensor) -> Tensor:
        return a * b

    @torch.library.custom_op("benchmarks::product_backward", mutates_args=())
    def bare_backward(a: Tensor, b: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        return head * b, head * a

    bare.register_autograd(
        lambda ctx, head: bare_backward(*ctx.saved_tensors, head),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )

    @tuner.pytorch.op
    def ours(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        return a * b

    def step(function: Form) -> object:
        return torch.autograd.grad(function(*leaves), leaves, head)

    head, leaves = torch.randn(8), [torch.randn(8, requires_grad=True) for _ in range(2)]
    calls: dict[str, Callable[[], object]] = {}
    functions: dict[str, Form] = {"ours": ours, "torch.library": bare}
    for name, function in functions.items():
        calls[f"{name}, no gradient"] = functools.partial(function, head, head)
        calls[f"{name}, recorded"] = functools.partial(function, *leaves)
        calls[f"{name}, with backward"] = functools.partial(step, function)
    return calls


def report(title: str, runs: Mapping[str, Callable[[], object]], seconds: float) -> None:
    """Times the runs in turns, so that a busy moment does not fall on one of them."""
    rounds = [[median_seconds(run, seconds) for run in runs.values()] for _ in range(_ROUNDS)]
    print(f"{title}, microseconds")
    for name, times in zip(runs, zip(*rounds, strict=True), strict=True):
        print(f"  {name:32}{1e6 * statistics.median(times):10.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    report("One training step", training_steps(not args.no_compile), 0.4)
    report("A product of two 8-element tensors", tiny_calls(), 0.1)


if __name__ == "__main__":
    main()
