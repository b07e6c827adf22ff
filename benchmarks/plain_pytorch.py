"""torch.compile(backend="te_adjoint") on each workload's plainest PyTorch form, against its TE."""

import argparse
import functools
import statistics

import reference
import torch
import torch_forms
import torch_sparse
from cases import Case
from changing_shapes import in_turns
from masked import MASKED, WINDOW
from sides import leaves
from torch import Tensor
from torch.nn import functional
from torch_forms import squared_distances
from workloads import WORKLOADS

import tuner


def window_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    j = torch.arange(q.shape[1])
    return torch_sparse.by_products(q, k, v, (j <= j[:, None]) & (j > j[:, None] - WINDOW))


def splat(pixels: Tensor, centres: Tensor, opacity: Tensor, colours: Tensor) -> Tensor:
    alpha = 0.99 * opacity.sigmoid() * (-50 * squared_distances(pixels, centres)).exp()
    return (functional.pad(1 - alpha[:, :-1], (1, 0), value=1).cumprod(1) * alpha) @ colours


# The workloads that are left out have a loop over time, or sizes that are read from data.
PLAINEST = {name: torch_forms.FORMS[name][0] for name in (*WORKLOADS, *MASKED, "long_cumsum")} | {
    "capsule_conv": lambda x, w: torch.einsum(
        "nhwcikrs,rscokj->nhwoij", x.unfold(1, 3, 2).unfold(2, 3, 2), w
    ),
    "dynamic_filter": torch_forms.filter_by_unfold,
    "band_scores": torch_forms.band_by_unfold,
    "window_attention": window_attention,
    "capped_alibi_attention": functools.partial(torch_sparse.capped_rows, 2**30),
    "linear_cross_entropy": lambda x, w, labels: functional.cross_entropy(
        x @ w.T, labels, reduction="none"
    ),
    "soft_nearest": lambda x, y, potential: (potential - squared_distances(x, y)).logsumexp(1),
    "splat": splat,
    "graph_attention": functools.partial(torch_sparse.graph_attention, torch_sparse.added),
    "expert_matmul": lambda x, w, experts: torch.einsum("nk,nko->no", x, w[experts]),
    "nearest_eight": lambda x, y: squared_distances(x, y).topk(8, largest=False).values,
}


def against_the_expression(name: str) -> float:
    case = Case(name, "cpu", "cpu", "pytorch")
    problem, form = reference.load(case), PLAINEST[name]
    inputs = leaves(problem.inputs)

    def step(function: torch_forms.Form) -> list[Tensor]:
        output, floats = function(*inputs), [x for x in inputs if x.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, floats, problem.head)]

    torch.compiler.reset()
    sides = (
        tuner.pytorch.op(case.workload.forward),
        torch.compile(form, backend="te_adjoint", dynamic=False),
    )
    for side in sides:
        assert reference.is_close_enough(
            case, problem, reference.error(step(side), problem.answers)
        )
    written, traced = in_turns([functools.partial(step, side) for side in sides])
    print(f"| `{name}` | {written:.3g} | {traced:.3g} | {written / traced:.2f} |", flush=True)
    return written / traced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PLAINEST))
    print("| Workload | TE, ms | PyTorch's form, ms | Share of the speed |")
    shares = list(map(against_the_expression, parser.parse_args().names))
    print(f"Mean {statistics.geometric_mean(shares):.2f}, worst {min(shares):.2f}")


if __name__ == "__main__":
    main()
