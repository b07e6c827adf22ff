"""The back end's entry point, its options, and its report."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

import adjoint
from tuner.dynamo.regions import take_regions
from tuner.dynamo.substitution import Region
from tuner.host import private_torch
from tuner.pytorch.kernels import Logbook
from tuner.pytorch.library import Lease, LibraryOperator
from tuner.search.budget import split

_OPTIONS = "log", "trials", "seconds", "seed"


@dataclass
class Explanation:
    """Which nodes of a function's graphs we took, and why not the others."""

    regions: list[Region] = field(default_factory=list)
    left: list[tuple[str, str]] = field(default_factory=list)

    def equations(self) -> str:
        """Of each region's forward pass."""
        return "\n\n".join(adjoint.equations(region.forward.outputs) for region in self.regions)

    def __str__(self) -> str:
        taken = [
            f"region {n}: {', '.join(region.nodes)}" for n, region in enumerate(self.regions, 1)
        ]
        return "\n".join([*taken, *(f"PyTorch: {name}, as {why}" for name, why in self.left)])


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    report: Explanation | None = None,
) -> Callable[..., Any]:
    """What torch.compile calls. docs/compile.md describes the options."""
    budget = dict(options or {})
    if unknown := budget.keys() - set(_OPTIONS):
        raise ValueError(f"te_adjoint has no option {min(unknown)!r}, only {', '.join(_OPTIONS)}")
    logbook, lease, seed = Logbook(budget.pop("log", None)), Lease(), budget.pop("seed", 0)
    with private_torch.tracing(module.graph):
        regions, left = take_regions(module)
    shares = list(split(budget.get("trials"), budget.get("seconds"), [1] * len(regions)))
    for region, share in zip(regions, shares, strict=True):
        operator = LibraryOperator(
            "region", region.forward, region.wanted, region.device, logbook, lease
        )
        region.run = _tuning_first(region, operator, seed=seed, **share) if budget else operator
    module.meta["te_adjoint"] = lease
    if report is not None:
        report.regions += regions
        report.left += left.items()
    return module.forward


def _tuning_first(region: Region, operator: LibraryOperator, **budget: Any) -> Callable[..., Any]:
    """Tuning waits for the first call, as it needs real tensors."""

    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        operator.tune(tensors, **budget)
        region.run = operator
        return operator(*tensors)

    return run


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls `function` once, through the back end."""
    report = Explanation()
    torch.compile(function, backend=functools.partial(compile_graph, report=report))(
        *args, **kwargs
    )
    return report
