"""The table of rules.

A rule takes a `Call` and the operator's arguments in the order of its schema, with a `Value` for
each tensor. It gives a `Value` for each result, which is then cast to the result's type.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tuner.dynamo.values import Builder, Shape

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Call(NamedTuple):
    """PyTorch has already checked the arguments, and worked out the first result's type."""

    graph: Builder
    shape: Shape
    dtype: str
    operands: tuple[Any, ...]  # the arguments as PyTorch has them


RULES: dict[str, Callable[..., Any]] = {}
"""By an operator's name, as in "max", or by that of one overload, as in "max.dim"."""


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
