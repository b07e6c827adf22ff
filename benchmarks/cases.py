"""A case is one workload at one size on one device, with the files that belong to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import fresh
from masked import MASKED
from ragged import RAGGED
from scans import SCANS
from tvm import te
from unseen import UNSEEN
from workloads import WORKLOADS, Shapes, Workload

import tuner

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "benchmarks"

_HALF = {"matmul_float16": replace(WORKLOADS["matmul"], group="float16")}
SUITES = {"unseen": UNSEEN, "scan": SCANS, "masked": MASKED, "ragged": RAGGED} | fresh.SETS
"""Beside the usual workloads, by their group."""
_ALL = WORKLOADS | _HALF | {name: w for suite in SUITES.values() for name, w in suite.items()}
FLAGS = {"--scans" if suite == "scan" else f"--{suite}": suite for suite in SUITES}


@dataclass(frozen=True)
class Case:
    name: str
    size: str
    device: str
    through: str
    precision: str = "float32"

    @property
    def workload(self) -> Workload:
        return _ALL[self.name]

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = getattr(self.workload, self.size)
        return shapes

    @property
    def dtype(self) -> str:
        return "float16" if self.name in _HALF else self.precision

    @property
    def target(self) -> str:
        return "cuda" if self.device == "cuda" else "llvm"

    @property
    def variant(self) -> list[str]:
        """What sets this case apart from a kernel on a CPU at the usual size."""
        parts = dict.fromkeys([self.device, self.size, self.through, self.precision])
        return [part for part in parts if part not in ("cpu", "kernel", "float32")]

    @property
    def best_log(self) -> Path:
        return ROOT.joinpath("logs", *self.variant, f"{self.name}.jsonl")

    @property
    def working_log(self) -> Path:
        if self.device == "cuda":
            return self.best_log.parent / "trials" / self.best_log.name
        return BUILD / self.best_log.relative_to(ROOT)

    def forward(self) -> tuple[list[te.Tensor], te.Tensor]:
        return self.workload.applied(self.shapes, self.dtype)

    def step(self) -> tuple[list[te.Tensor], list[te.Tensor]]:
        return tuner.training_step(*self.forward())


def kept_in(device: str) -> Path:
    """A GPU is hard to come by, so what one measured stays in the repository."""
    return ROOT / "logs" / "cuda" if device == "cuda" else BUILD


def results_path(chosen: Sequence[Case]) -> Path:
    suite = [name for name in SUITES if all(case.workload.group == name for case in chosen)]
    stem = "-".join(["results", *chosen[0].variant, *suite])
    return kept_in(chosen[0].device) / f"{stem}.json"


def select(
    names: Sequence[str], suite: str | None, size: str, device: str, *variant: str
) -> list[Case]:
    usual = SUITES[suite] if suite else WORKLOADS | (_HALF if device == "cuda" else {})
    cases = [Case(name, size, device, *variant) for name in names or usual]
    for case in cases:
        if case.name not in _ALL:
            raise ValueError(f"there is no workload {case.name!r}; choose from {', '.join(_ALL)}")
        if not case.shapes:
            raise ValueError(f"{case.name} has no size {size!r}")
    return cases


def order(name: str) -> int:
    return list(_ALL).index(name)
