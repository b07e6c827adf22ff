"""The end of a run: its finalists are built as whole programs, checked, and timed in turns."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.log.history import Choice
from tuner.search.budget import Budget
from tuner.workers.messages import Race, Trial
from tuner.workers.pool import Pool

_MARGIN = 1.02  # what a finalist must gain over the default, so that noise never picks a slower one
_BRIEFLY = 1e-9  # as the time to beat, since the race does the timing


class Verdict(NamedTuple):
    winner: Choice
    times: list[float]
    default_times: list[float]


def hold_final(
    default: Choice,
    entrants: Sequence[Choice],
    pool: Pool,
    budget: Budget,
    build_seconds: float,
    failures: Counter[str],
) -> Verdict | None:
    """None if there was no time to check the default. Entrants that fail count in `failures`."""
    lineup = [c for n, c in enumerate(entrants) if c != default and c not in entrants[:n]]
    lineup.insert(1, default)

    def checks() -> Iterator[Trial]:
        for position, choice in enumerate(lineup):
            if position < 2 or budget.left() > 1.5 * build_seconds + 0.5:
                yield Trial(choice, best=_BRIEFLY)

    choices: list[Choice] = []
    rows: list[list[float]] = []
    for trial, reply in pool.run(checks(), budget.end):
        if reply.failure is None:
            place = 0 if trial.choice == default else len(choices)
            choices.insert(place, trial.choice)
            rows.insert(place, reply.times[0])
        elif trial.choice == default and reply.failure.kind != "lost":
            raise reply.as_fatal_error()
        else:
            failures[reply.failure.kind] += 1
    if default not in choices:
        return None

    # If the race is cut short, the brief times of the checks decide.
    race = Race(choices, max(min(0.2 * len(choices), budget.left() - 0.2), 0.02))
    for _, reply in pool.run([race], budget.end + 0.05 * (budget.end - budget.start)):
        rows = reply.times or rows
    scores = [statistics.median(row) * (_MARGIN if n else 1) for n, row in enumerate(rows)]
    winner = scores.index(min(scores))
    return Verdict(choices[winner], rows[winner], rows[0])
