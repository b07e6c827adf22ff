"""What a tuning run may spend."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    start: float
    end: float
    trials: float

    def left(self) -> float:
        return self.end - time.monotonic()
