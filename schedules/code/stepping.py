"""The loop over a scan's steps."""

import itertools
from collections.abc import Sequence

from adjoint.ir.expr import TRUE, Expr
from schedules.code.statements import Block, If, Let, Loop, Statement
from schedules.nests.timing import Timing

Turn = tuple[Timing, Expr, Block]
"""When a block runs, and the variable for its row."""


def stepped(step: Expr, turns: Sequence[Turn]) -> Statement:
    body: list[Statement] = []
    for (again, when), run in itertools.groupby(turns, lambda t: (t[0].turn, t[0].replays)):
        inner: list[Statement] = []
        for (timing, row), alike in itertools.groupby(run, lambda turn: turn[:2]):
            block = [statement for *_, own in alike for statement in own]
            inner += _only_if(timing.runs, [Let(row, timing.row, block)])
        body += inner if again is None else _only_if(when, [Loop(again, inner)])
    return Loop(step, body)


def _only_if(condition: Expr, body: list[Statement]) -> list[Statement]:
    return body if condition is TRUE else [If(condition, body)]
