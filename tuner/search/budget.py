"""What a tuning run may spend."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

DEFAULT_TRIALS = 64


@dataclass(frozen=True)
class Budget:
    start: float
    end: float
    trials: float

    def left(self) -> float:
        return self.end - time.monotonic()


def split(
    trials: int | None, seconds: float | None, shares: Sequence[float]
) -> Iterator[dict[str, Any]]:
    """The `trials` and `seconds` of each of several runs that share one budget."""
    trials = DEFAULT_TRIALS if trials is None and seconds is None else trials
    for n, share in enumerate(shares):
        before, after = (sum(shares[:end]) / sum(shares) for end in (n, n + 1))
        own = trials and math.ceil(after * trials) - math.ceil(before * trials)
        yield {"trials": own, "seconds": seconds and seconds * share / sum(shares)}
