"""How a kernel came to be as it is."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec


class Origin(msgspec.Struct, frozen=True):
    """Where the config of one of a program's kernels came from."""

    kernel: str
    summary: str
    config: dict[str, Any]
    fallback: str | None  # why the default was used; None if the config came from the log
    nearest: str | None = None  # the input shapes that it was tuned at, if not at these

    def __str__(self) -> str:
        source = f"default, as {self.fallback}" if self.fallback else "from the log"
        source += f", tuned at the nearest shapes ({self.nearest})" if self.nearest else ""
        return f"{self.summary}: {source}"


@dataclass
class Outcome:
    """How a run is going, or how it went."""

    subject: tuple[
        str, tuple[int, ...], dict[str, Any], str
    ]  # the program, sizes, target and device
    fraction: float = 0.0
    trials: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    wall_seconds: float = 0.0
    default_seconds: float | None = None
    tuned_seconds: float | None = None
