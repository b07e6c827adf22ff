"""Each case's inputs and head, and the float64 answers that a side must give for its time to count.

At a tie or a kink the gradient is a matter of convention, and next to one, of rounding. The head
is zero at those few outputs, so every element of every gradient has one right value.
"""

import hashlib
import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch_forms
import torch_sparse
from cases import BUILD, Case
from torch import Tensor
from workloads import Ids, Offsets, Rows, Uniform

from tuner.files import replacing

# Of an element's own size plus the typical size in its tensor.
TOLERANCE = {"float32": 2e-4, "float16": 4e-3, "float64": 1e-11, "bfloat16": 3e-2}
_ROWS_AT_ONCE = {"cpu": 64, "cuda": 512}


class Problem(NamedTuple):
    inputs: list[Tensor]
    head: Tensor
    answers: list[Tensor]


def _any_equal(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(1) == b).any(2)


def _close_race(scores: Tensor) -> Tensor:
    best = scores.topk(2, dim=2).values
    return best.select(2, 0) - best.select(2, 1) < 1e-5


def _on_a_grid_line(image: Tensor, grid: Tensor) -> Tensor:
    last = grid.new_tensor([image.shape[3] - 1, image.shape[2] - 1]).view(2, 1, 1)
    pixels = (0.5 * grid + 1) * last / 2
    return ((pixels - pixels.round()).abs() < 1e-4).any(1, keepdim=True)


def _close_neighbours(x: Tensor, y: Tensor) -> Tensor:
    close = torch_sparse.nearest(9, 500, x, y).diff() < 2e-5
    return close | torch.nn.functional.pad(close[:, :-1], (1, 0))


def _tied_maxima(x: Tensor, offsets: Tensor) -> Tensor:
    at_top = x == torch_sparse.bagged_max(x, offsets)[torch_sparse.rows_of(offsets, len(x))]
    return torch.segment_reduce(at_top.to(x), "sum", offsets=offsets) > 1


_KINKS: dict[str, torch_forms.Form] = {
    "l1_distance": _any_equal,
    "maxplus_matmul": lambda *inputs: _close_race(torch_forms.outer_sums(*inputs)),
    "batch_norm_relu": lambda *inputs: torch_forms.batch_norm(*inputs).abs() < 1e-4,
    "chamfer": lambda *inputs: _close_race(-torch_forms.squared_distances(*inputs)),
    "nearest_eight": _close_neighbours,
    "segment_max": _tied_maxima,
    "grid_sample": _on_a_grid_line,
}
# Where an intermediate would not fit in float64: the inputs that share the output's first axis.
_BY_ROWS = dict.fromkeys(["l1_distance", "gauss_matvec", "splat", "soft_nearest"], (0,))
_BY_ROWS |= dict.fromkeys(["log_matmul", "maxplus_matmul"], (0, 1))
_BY_ROWS |= {"capped_alibi_attention": (0, 1, 2, 3), "linear_cross_entropy": (0, 2)}


def draw(case: Case) -> tuple[list[Tensor], Tensor]:
    """The inputs and the head, the same in every process."""
    generator = torch.Generator(case.device).manual_seed(0)

    def drawn(spec: Sequence[int] | Ids | Uniform) -> Tensor:
        if isinstance(spec, Offsets):
            rows = drawn(Rows((spec.bound,), spec.shape[0] - 1))
            return torch.searchsorted(rows, torch.arange(spec.shape[0], device=case.device))
        if isinstance(spec, Rows):
            skewed = drawn(Uniform((spec.shape[0] - spec.bound,), 0, 1)) ** 3 * spec.bound
            every = torch.arange(spec.bound, device=case.device)
            return torch.cat([every, skewed.long().clamp(max=spec.bound - 1)]).sort().values
        if isinstance(spec, Ids):
            bounds = spec.least, spec.bound
            return torch.randint(*bounds, spec.shape, generator=generator, device=case.device)
        if isinstance(spec, Uniform):
            unit = torch.rand(spec.shape, generator=generator, device=case.device)
            return (spec.low + (spec.high - spec.low) * unit).to(getattr(torch, case.dtype))
        normal = torch.randn(spec, generator=generator, device=case.device)
        return normal.to(getattr(torch, case.dtype))

    return list(map(drawn, case.shapes)), drawn([int(n) for n in case.forward()[1].shape])


def load(case: Case) -> Problem:
    """A CPU's answers are kept on disk. A GPU solves the case faster than it could read them."""
    if case.device == "cpu" and _path(case).exists():
        return Problem(*torch.load(_path(case), weights_only=True))
    inputs, head = draw(case)
    problem = Problem(inputs, head, _solve(case, inputs, head))
    if case.device == "cpu":
        for outdated in _path(case).parent.glob(f"{case.name}-{case.size}-{case.dtype}-*"):
            outdated.unlink()
        with replacing(_path(case)) as draft:
            torch.save(tuple(problem), draft)
    return problem


def is_close_enough(case: Case, problem: Problem, found: float) -> bool:
    """Where the type cannot hold a workload that closely, a side may be twice as far off as
    PyTorch. That is so for CTC's long sums of logarithms, and for intermediates in bfloat16."""
    if found <= TOLERANCE[case.dtype] or (case.name != "ctc" and case.dtype != "bfloat16"):
        return found <= TOLERANCE[case.dtype]
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in problem.inputs]
    output = torch_forms.forms_for(case.name, case.device, "eager")[0](*inputs)
    floats = [x for x in inputs if x.requires_grad]
    results = output.detach(), *torch.autograd.grad(output, floats, problem.head)
    return found <= 2 * error(results, problem.answers) < math.inf


def error(results: Sequence[Tensor], answers: Sequence[Tensor]) -> float:
    """The worst element's error, in the unit of TOLERANCE."""
    worst = 0.0
    for result, answer in zip(results, answers, strict=True):
        if result.shape != answer.shape or not result.isfinite().all():
            return math.inf
        typical = answer.square().mean(dtype=torch.float64).sqrt().item()
        worst = max(worst, ((result - answer).abs() / (answer.abs() + typical)).max().item())
    return worst


def _path(case: Case) -> Path:
    files = __file__, torch_forms.__file__, inspect.getfile(inspect.unwrap(case.workload.forward))
    sources = "".join(Path(file).read_text() for file in files)
    digest = hashlib.sha256(f"{case.shapes}{sources}".encode()).hexdigest()[:12]
    return BUILD / "answers" / f"{case.name}-{case.size}-{case.dtype}-{digest}.pt"


def _solve(case: Case, inputs: list[Tensor], head: Tensor) -> list[Tensor]:
    """The output and the gradients. Zeroes `head` at the kinks."""
    inputs = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    sliced = _BY_ROWS.get(case.name, ())
    step = len(head) if not sliced else 1 if head.ndim > 2 else _ROWS_AT_ONCE[case.device]
    outputs = []
    for start in range(0, len(head), step):
        rows = slice(start, start + step)
        part = [x[rows] if n in sliced else x for n, x in enumerate(inputs)]
        if case.name in _KINKS:
            with torch.no_grad():
                head[rows] *= ~_KINKS[case.name](*part)
        output = torch_forms.FORMS[case.name][0](*part)
        torch.autograd.backward(output, head[rows].to(output))
        outputs.append(output.detach())
    answers = [torch.cat(outputs), *(x.grad for x in inputs if x.grad is not None)]
    return answers if case.dtype == "float64" else [answer.float() for answer in answers]
