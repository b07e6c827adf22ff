"""Keeps the checks that TVM puts on a function's arguments quick to compile.

In one function, every argument's pointer is live across every later check, so LLVM takes
quadratic time: 20 seconds for 400 arguments. Batches of checks each get a function instead.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from tvm import ir, tirx

from schedules.code.function import find_nodes, sequence

_MOST_CHECKS_IN_LINE = 320  # about 32 arguments
_BATCH = 40


def batch_checks() -> Any:
    """A pass to run after MakePackedAPI."""
    return tirx.transform.prim_func_pass(lambda function, *_: _batched(function), opt_level=0)


def _batched(function: Any) -> Any:
    prologue = list(_flattened(function.body))
    checks = [n for n, statement in enumerate(prologue) if _is_check(statement)]
    if len(checks) <= _MOST_CHECKS_IN_LINE:
        return function
    definitions = {
        statement.var if isinstance(statement, tirx.Bind) else statement.buffer: n
        for n, statement in enumerate(prologue)
        if isinstance(statement, tirx.Bind | tirx.DeclBuffer)
    }
    batches = []
    for first in range(0, len(checks), _BATCH):
        needed = _with_definitions(checks[first : first + _BATCH], prologue, definitions)
        name = ir.StringImm(f"{function.attrs['global_symbol']}_checks{first}")
        batches.append(tirx.AttrStmt(0, "compute_scope", name, sequence(needed)))
    rest = _nested([statement for statement in prologue if not _is_check(statement)])
    batched = ir.IRModule({"main": function.with_body(sequence(batches + rest))})
    return tirx.transform.ConvertSSA()(batched)["main"]


def _flattened(body: Any) -> Iterator[Any]:
    """TVM nests the statements inside notes on alignment and on the device. Those come first."""
    pending = tirx.stmt_list(body)[::-1]
    while pending:
        yield (statement := pending.pop())
        if _is_note(statement):
            pending += tirx.stmt_list(statement.body)[::-1]


def _nested(statements: Sequence[Any]) -> list[Any]:
    tail: list[Any] = []
    for each in reversed(statements):
        if _is_note(each):
            tail = [tirx.AttrStmt(each.node, each.attr_key, each.value, sequence(tail[::-1]))]
        else:
            tail.append(each)
    return tail[::-1]


def _is_note(statement: Any) -> bool:
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key != "compute_scope"


def _is_check(statement: Any) -> bool:
    inner = statement.then_case if isinstance(statement, tirx.IfThenElse) else statement
    return isinstance(inner, tirx.AssertStmt)


def _with_definitions(
    checks: Sequence[int], prologue: Sequence[Any], definitions: dict[Any, int]
) -> list[Any]:
    """In their first order, so that nothing is read before the check that makes it safe."""
    needed, pending = set(), list(checks)
    while pending:
        if (n := pending.pop()) not in needed:
            needed.add(n)
            pending += [definitions[v] for v in find_nodes(prologue[n], ir.Var) if v in definitions]
    return [prologue[n] for n in sorted(needed)]
