"""PyTorch operators whose shapes change, and per-sample gradients."""

import argparse
import functools
import os
import runpy
import statistics
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import reference
import torch
from cases import ROOT, Case
from sides import leaves, median_seconds
from torch import Tensor, func
from torch_forms import FORMS, Form

import tuner
from tuner.cli.examples import l1_distance

# For each input, the dimensions that are a batch size, a length, or a count of nodes or edges.
VARYING: dict[str, list[list[int]]] = {
    "l1_distance": [[0], []],
    "gauss_matvec": [[0], [0], [0]],
    "log_matmul": [[0, 1], [0]],
    "maxplus_matmul": [[0, 1], [0]],
    "capsule_conv": [[0], []],
    "cost_volume": [[0], [0]],
    "dynamic_filter": [[0], [0]],
    "band_scores": [[0, 1], [0, 1]],
    "gated_recurrence": [[0, 1], [0, 1]],
    "selective_scan": [[0, 1], [0, 1], [], [0, 1], [0, 1]],
    "gated_cell": [[0, 1], [], []],
    "ctc": [[0, 1], [0]],
    "soft_dtw": [[0, 1, 2]],
    "wave": [[], [], [0]],
    "splat": [[0], [0], [0], [0]],
    "long_cumsum": [[1]],
    "csr_aggregate": [[0], [0], [0], [0]],
    "graph_attention": [[0], [0], [0], [0], [0]],
    "segment_max": [[0], [0]],
    "expert_matmul": [[0], [], [0]],
    "packed_attention": [[1], [1], [1], [0]],
    "nearest_eight": [[0], [0]],
}
_ROUNDS = 3


def in_turns(runs: Sequence[Callable[[], object]]) -> list[float]:
    """Milliseconds. A busy moment then does not fall on one run alone."""
    rounds = [[median_seconds(run, 0.25) for run in runs] for _ in range(_ROUNDS)]
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


def symbolic_against_fixed(name: str) -> float:
    case = Case(name, "cpu", "cpu", "pytorch")
    drawn, head = reference.draw(case)
    inputs = leaves(drawn)
    fixed, symbolic = (tuner.pytorch.op(case.workload.forward) for _ in range(2))
    # An earlier batch, of which only the shapes matter.
    earlier = [
        [n + (d in dims) for d, n in enumerate(x.shape)]
        for x, dims in zip(inputs, VARYING[name], strict=True)
    ]
    symbolic.library_call(
        *leaves([x.new_empty(shape) for x, shape in zip(inputs, earlier, strict=True)])
    )

    def step(operator: Form) -> list[Tensor]:
        output = operator(*inputs)
        return [output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], head)]

    for ours, theirs in zip(step(symbolic), step(fixed), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm(), name
    sizes = len(symbolic.kernels[0].signature.sizes)
    before, after = in_turns([functools.partial(step, each) for each in (fixed, symbolic)])
    print(
        f"| `{name}` | {sizes} | {before:.3g} | {after:.3g} | {after / before:.2f}x |", flush=True
    )
    return after / before


def per_sample_gradients() -> None:
    """Each sample has 64 rows, which meet 128 shared centres of 64 features."""
    samples, centres = torch.randn(64, 64, 64), torch.randn(128, 64)

    def gradients(distance: Form) -> Callable[..., Any]:
        def loss(centres: Tensor, rows: Tensor) -> Tensor:
            return (distance(rows, centres) / -8).logsumexp(1).mean()

        return func.vmap(func.grad(loss), (None, 0))

    broadcast, cdist = FORMS["l1_distance"]
    sides = {
        "ours": gradients(tuner.pytorch.op(l1_distance)),
        "PyTorch": gradients(broadcast),
        "PyTorch, cdist": gradients(cdist),
        "torch.compile": torch.compile(gradients(broadcast), dynamic=False),
    }
    expected = gradients(broadcast)(centres.double(), samples.double())
    for name, side in list(sides.items()):
        if (side(centres, samples) - expected).norm() > 1e-3 * expected.norm():
            print(f"{name} gives wrong values")
            del sides[name]
    times = in_turns([functools.partial(side, centres, samples) for side in sides.values()])
    print("Per-sample gradients:", *(f"{n} {t:.3g} ms;" for n, t in zip(sides, times, strict=True)))


def whole_training() -> None:
    """The example's 500 steps, with empty caches."""
    example = runpy.run_path(str(ROOT / "examples" / "selective_scan.py"))
    compiled_step = torch.compile(example["plain_step"], dynamic=True)
    sides = {
        "ours": example["scan"],
        "PyTorch": example["plain_scan"],
        "torch.compile of the step": functools.partial(example["plain_scan"], step=compiled_step),
    }
    list(example["train"](example["plain_scan"], 1))  # PyTorch's own imports are no side's cost
    for name, scan in sides.items():
        losses, seconds = zip(*example["train"](scan, 100), strict=True)
        print(f"{name}: {sum(seconds):.1f} s, losses", *(f"{loss:.4f}" for loss in losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these workloads, and nothing else")
    names = parser.parse_args().names
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(
            TE_ADJOINT_CACHE=f"{cache}/ours", TORCHINDUCTOR_CACHE_DIR=f"{cache}/torch"
        )
        if not names:
            whole_training()
            per_sample_gradients()
        print("| Workload | Symbolic sizes | Fixed, ms | Symbolic, ms | Ratio |")
        ratios = list(map(symbolic_against_fixed, names or VARYING))
    print(f"Mean {statistics.geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
