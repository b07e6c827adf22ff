"""How long to time something, and how."""

import time
from collections.abc import Callable, Sequence

Sampler = Callable[[int], float]
"""Runs something a number of times, and gives the mean seconds of one run."""

_SAMPLE_SECONDS = 0.002
_WARM_UP_SECONDS = 0.005
_MAX_SAMPLES = 25


def wall_clock(run: Callable[[], object]) -> Sampler:
    def sample(number: int) -> float:
        start = time.perf_counter()
        for _ in range(number):
            run()
        return max(time.perf_counter() - start, 1e-9) / number

    return sample


def _batch(seconds: float, sample_seconds: float) -> int:
    return max(int(sample_seconds / seconds), 1)


def time_against(sample: Sampler, first: float, best: float | None) -> list[float]:
    """Times a candidate that has run once. The closer it is to `best`, the longer it gets."""
    if best is not None and first > 4 * best + 0.02:
        return [first]
    warm = time.perf_counter() + _WARM_UP_SECONDS - first
    while time.perf_counter() < warm:  # cores wake, and the last worker's threads go to sleep
        first = sample(1)
    number = _batch(first, _SAMPLE_SECONDS)
    times = [sample(number)]
    while len(times) < 15:
        behind = 1.0 if best is None else min(times) / best
        samples, seconds = (2, 0.0) if behind > 2.5 else (3, 0.015) if behind > 1.1 else (5, 0.05)
        spent = sum(times) * number
        if (len(times) >= samples and spent >= seconds) or (len(times) >= 2 and spent > 0.5):
            break
        times.append(sample(number))
    return times


def time_in_turns(samplers: Sequence[Sampler], seconds: float) -> list[list[float]]:
    end = time.perf_counter() + seconds
    share = seconds / len(samplers) / _MAX_SAMPLES
    numbers = [_batch(min(sample(1), sample(1)), share) for sample in samplers]
    rows: list[list[float]] = [[] for _ in samplers]
    while len(rows[0]) < 5 or (len(rows[0]) < _MAX_SAMPLES and time.perf_counter() < end):
        for row, sample, number in zip(rows, samplers, numbers, strict=True):
            row.append(sample(number))
    return rows
