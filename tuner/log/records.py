"""The lines of a tuning log. docs/logs.md describes the format."""

import functools
import importlib.metadata
import statistics
from typing import Annotated, Any, Literal

import msgspec

FORMAT: Literal[1] = 1
TAG = "te_adjoint"

Config = dict[str, Any]
Times = list[Annotated[float, msgspec.Meta(gt=0)]]
FailureKind = Literal["build", "run", "crash", "timeout", "wrong", "lost"]


class Failure(msgspec.Struct, frozen=True):
    kind: FailureKind
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class _Line(msgspec.Struct, tag_field=TAG, kw_only=True, omit_defaults=True, gc=False):
    format: Literal[1]
    program: str


class ProgramRecord(_Line, tag="program", kw_only=True):
    """What was tuned, so that a log can be shown and exported without the user's code."""

    name: str
    signature: str
    graph: str


class Measured(_Line, kw_only=True):
    target: dict[str, Any]
    device: str
    versions: dict[str, str]
    date: str
    sizes: tuple[int, ...]
    fusion: Config
    times: Times = []

    @property
    def seconds(self) -> float:
        return statistics.median(self.times) if self.times else float("inf")


class KernelRecord(Measured, tag="kernel", kw_only=True):
    """One trial: one kernel of a program under one config."""

    kernel: str
    summary: str
    config: Config
    default: bool = False
    code: str | None = None
    failure: Failure | None = None


class StepRecord(Measured, tag="step", kw_only=True):
    """The winner of a run: a whole program, timed in turns with its default."""

    configs: dict[str, Config]
    times: Annotated[Times, msgspec.Meta(min_length=1)]
    default_times: Annotated[Times, msgspec.Meta(min_length=1)]

    @property
    def default_seconds(self) -> float:
        return statistics.median(self.default_times)

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.seconds


Record = ProgramRecord | KernelRecord | StepRecord


def canonical(value: Any) -> bytes:
    """Equal for equal JSON values."""
    return msgspec.json.encode(value, order="sorted")


@functools.cache
def versions() -> dict[str, str]:
    try:
        own = importlib.metadata.version("te-adjoint")
    except importlib.metadata.PackageNotFoundError:
        own = "source"
    return {"te-adjoint": own, "tvm": importlib.metadata.version("apache-tvm")}
