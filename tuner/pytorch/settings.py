"""The plain values that a formula reads from its closure, its globals or its object.

Its bytecode names them, as `SCALE`, `self.training` or `config["eps"]`. Each such route is
followed again at every call, and so are those of the Python functions that it leads to.
"""

import dis
import enum
import functools
import numbers
import sys
from collections.abc import Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

Hop = tuple[bool, Any]
"""(True, an attribute's name) or (False, a key)."""
Route = tuple[Any, tuple[Hop, ...]]
"""Where it starts, and its steps."""

_LIBRARIES = {"tvm", "tvm_ffi", "numpy", "torch", "adjoint", "schedules", *sys.stdlib_module_names}
_PLAIN = (numbers.Number, str, np.generic, enum.Enum, type(None))
_CONTAINERS = (tuple, list, dict, set, frozenset)
_READING_METHODS = ("get", "items", "keys", "values", "index", "count")


def routes_of(formula: Any) -> list[Route]:
    routes: list[Route] = []
    pending, seen = [formula], list[Any]()
    while pending:
        if any(function is pending[-1] or _same_method(function, pending[-1]) for function in seen):
            pending.pop()
            continue
        seen.append(function := pending.pop())
        for start, steps in _written_in(function):
            value = _reached(start, steps)
            if isinstance(value, BuiltinMethodType):
                routes += [(start, steps[:-1])] * (value.__name__ in _READING_METHODS)
            elif not is_from_a_library(value):
                routes.append((start, steps))
                pending += [value] * callable(value)
                routes += [(start, (*steps, (True, name))) for name in _plain_attributes(value)]
            elif callable(value) and not isinstance(_reached(start, steps[:1]), ModuleType):
                routes.append((start, steps))  # a choice such as `self.activation = topi.tanh`
    return routes


def follow(value: Any, steps: tuple[Hop, ...]) -> Any:
    """None if the route ends early, as a branch that is not taken may name anything."""
    for is_attribute, key in steps:
        if is_attribute:
            value = getattr(value, key, None)
        elif isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, tuple | list) and isinstance(key, int):
            value = value[key] if -len(value) <= key < len(value) else None
    return value


def state_of(routes: list[Route]) -> tuple[Any, ...]:
    """Equal while the formula would read the same."""
    return tuple([_described(_reached(*route)) for route in routes])


def plain_values(routes: list[Route]) -> tuple[Any, ...]:
    """The numbers, strings and flags among them, read in a way that torch.compile can follow."""
    values = [follow(start, steps) for start, steps in routes]
    values = [list(v.values()) if isinstance(v, dict) else v for v in values]
    parts = [part for v in values for part in (v if isinstance(v, tuple | list) else [v])]
    return tuple([part for part in parts if part is None or isinstance(part, int | float | str)])


def function_key(function: Any) -> Any:
    """Equal for functions that would do the same, such as one lambda made again for each call."""
    if isinstance(function, functools.partial):
        return function_key(function.func), _described((function.args, function.keywords))
    if is_from_a_library(function):
        return _described(function)
    if not isinstance(function, FunctionType):
        return _described(function), state_of(routes_of(function))
    defaults = _described((function.__defaults__, function.__kwdefaults__))
    return function.__code__, defaults, state_of(routes_of(function))


def functions_behind(function: Any) -> list[Any]:
    return [value for route in routes_of(function) if callable(value := _reached(*route))]


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN)


def _reached(start: Any, steps: tuple[Hop, ...]) -> Any:
    try:
        return follow(start, steps)
    except ValueError:  # a variable of the closure that is not yet assigned
        return None


def _described(value: Any, depth: int = 4) -> Any:
    if is_plain(value):
        return repr(value)  # as 1 == 1.0 == True
    if isinstance(value, _CONTAINERS) and depth:
        parts = value.items() if isinstance(value, dict) else value
        return tuple([_described(part, depth - 1) for part in parts])
    if isinstance(value, MethodType):  # a new object at each look
        return value.__func__, _Identity(value.__self__)
    return _Identity(value) if callable(value) else type(value)


class _Identity:
    """Compares by identity, and keeps its object alive so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def _same_method(a: Any, b: Any) -> bool:
    both = isinstance(a, MethodType) and isinstance(b, MethodType)
    return both and a.__self__ is b.__self__ and a.__func__ is b.__func__


def is_from_a_library(value: Any) -> bool:
    if isinstance(value, functools.partial) or not (
        callable(value) or isinstance(value, ModuleType)
    ):
        return False
    if type(value).__module__.startswith("tuner."):  # an operator has its formula's __module__
        return True
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).partition(".")[0] in _LIBRARIES


def _plain_attributes(value: Any) -> list[str]:
    """Of an object that is handed on whole, as nothing says which are read."""
    if callable(value) and not isinstance(value, type) and not hasattr(value, "training"):
        return []
    names = getattr(value, "__dict__", None) or getattr(type(value), "__slots__", ())
    return [n for n in names if not n.startswith("_") and is_plain(getattr(value, n, None))]


def _written_in(function: Any) -> Iterator[Route]:
    if isinstance(function, functools.partial):
        yield from ((function, ((True, name),)) for name in ("func", "args", "keywords"))
        return
    if not isinstance(function, FunctionType | MethodType | type):
        function = getattr(function, "forward", function.__call__)
    plain = getattr(function, "__func__", function)
    if not isinstance(plain, FunctionType):
        return
    code = plain.__code__
    cells = dict(zip(code.co_freevars, plain.__closure__ or (), strict=True))
    for is_global, name, steps in names_read(code):
        if is_global:
            yield plain.__globals__, ((False, name), *steps)
        elif name in cells:
            yield cells[name], ((True, "cell_contents"), *steps)
        elif plain is not function and code.co_varnames[:1] == (name,):
            yield function.__self__, steps


@functools.lru_cache(maxsize=1024)
def names_read(code: CodeType) -> list[tuple[bool, str, tuple[Hop, ...]]]:
    """(whether it is a global, a name, the steps after it). What the code assigns is left out."""
    found, assigned = [], set()
    lines = [line for line in dis.get_instructions(code) if line.opname != "EXTENDED_ARG"]
    for n, line in enumerate(lines):
        if line.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            assigned.add(line.argval)
        elif line.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in line.opname:
            name = line.argval[-1] if isinstance(line.argval, tuple) else line.argval
            if (steps := _steps_in(lines[n + 1 :])) is not None:
                found.append((line.opname == "LOAD_GLOBAL", name, steps))
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        found += [each for each in names_read(inner) if each[0] or each[1] in inner.co_freevars]
    kept = (each for each in found if assigned.isdisjoint([each[1], *(k for _, k in each[2])]))
    return list(dict.fromkeys(kept))


def _steps_in(lines: list[dis.Instruction]) -> tuple[Hop, ...] | None:
    """The attributes and constant keys that these start with. None if they end in a store."""
    match lines:
        case [first, *_] if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            step, length = (True, first.argval), 1
        case [first, second, *_] if first.opname == "LOAD_CONST" and (
            second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
        ):
            step, length = (False, first.argval), 2
        case [first, *_] if first.opname in ("STORE_ATTR", "COPY"):
            return None if first.opname == "STORE_ATTR" or lines[1].opname == "LOAD_ATTR" else ()
        case _:
            return ()
    rest = _steps_in(lines[length:])
    return None if rest is None else (step, *rest)
