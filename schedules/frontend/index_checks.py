"""The part of a plan that turns a read outside its tensor into an error."""

from collections.abc import Sequence
from dataclasses import replace

from adjoint.ir import build, index, reducers
from adjoint.ir.expr import INDEX, Expr, Tensor, const
from adjoint.ir.stage import Stage, map_of
from schedules.code.statements import If, Loop, Require, Statement
from schedules.frontend.bounds import Check
from schedules.frontend.program import Program


def message_of(number: int) -> str:
    """What compiled code says. It holds no names, so that equal programs share their code."""
    return f"an index is out of range (check {number})"


def size_checks(checks: Sequence[Check]) -> list[Statement]:
    """These run on the host, before anything else. Sizes that fit cost a comparison or two."""
    statements: list[Statement] = []
    for number, check in enumerate(checks):
        if not check.reads_data:
            search: Statement = Require(~check.strays, "ValueError", message_of(number))
            for a in reversed(check.axes):
                search = Loop(a, [search])
            statements.append(If(check.possible, [search]))
    return statements


def data_checks(program: Program) -> tuple[Program, dict[int, Tensor]]:
    """A program that sets a flag for each check on data, and those flags by number.

    It computes again the maps that it needs, which leaves the main program's fusion as it is.
    Its inputs are the main program's, and results of its reductions, scans and extern operators.
    """
    flags, stages = {}, []
    for number, check in enumerate(program.checks):
        if check.reads_data:
            flags[number] = Tensor(f"strayed{number}", (), "int32")
            stages += _searches(check, flags[number])
    needed = dict.fromkeys(tensor for stage in stages for tensor in stage.inputs)
    for stage in reversed(program.stages):
        own = None if stage.outputs[0] in program.states else map_of(stage)
        if own and stage.outputs[0] in needed:
            del needed[stage.outputs[0]]
            needed |= dict.fromkeys(stage.inputs)
            stages.insert(0, own)
    checking = replace(program, inputs=tuple(needed), outputs=tuple(flags.values()))
    return replace(checking, stages=tuple(stages), states={}), flags


def _searches(check: Check, flag: Tensor) -> list[Stage]:
    """In a ragged loop, a plain pass over all the indices nearly always settles it."""
    one, largest = const(1, "int32"), reducers.simple("max", "int32")
    parts = build.conjuncts(check.strays)
    if not check.axes or not any(map(_compares_with_data, parts)):
        value = build.select(check.strays, one, 0)
        return [Stage((flag,), (), (value,), check.axes, largest if check.axes else None)]
    anywhere = build.all_of(part for part in parts if not _compares_with_data(part))
    fewer = tuple(a for a in check.axes if a in anywhere.vars)
    suspect = replace(flag)
    return [
        *_searches(replace(check, axes=fewer, strays=anywhere), suspect),
        Stage((flag,), (), (one,), check.axes, largest, (suspect[()] > 0) & check.strays),
    ]


def _compares_with_data(condition: Expr) -> bool:
    """Whether it sets an axis against something read, as in k < offsets[i + 1]."""
    sides = (condition.args[0] if condition.op == "not" else condition).args
    atoms = (atom for side in sides if side.dtype == INDEX for atom in index.terms(side)[0])
    return bool(condition.tensors) and any(atom.is_axis for atom in atoms)
