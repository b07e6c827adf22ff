"""Python functions as arguments, such as a score modifier.

The torch tensors that one names become inputs. A graph of torch.compile can hold only tensors and
plain values, so there a function travels in pieces, and is put together again.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeVar

import torch

from tuner.pytorch import settings

_F = TypeVar("_F")
_FUNCTION, _PARTIAL, _OBJECT = "te_adjoint function", "te_adjoint partial", "te_adjoint object"
_DEEPEST = 4  # closures within closures, as a function may name itself

_run_while_tracing: Callable[[_F], _F] = torch.compiler.assume_constant_result
_kept: dict[str, Any] = {}  # for as long as a compiled graph may name them
_routes = SimpleNamespace()  # torch.compile would not see a dict grow


def tensors_named(function: Any) -> dict[str, torch.Tensor]:
    if not isinstance(function, FunctionType):
        return {}
    reads = settings.names_read(function.__code__)
    values = {name: function.__globals__.get(name) for is_global, name, _ in reads if is_global}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    values |= {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def rebound(function: FunctionType, values: Mapping[str, Any]) -> FunctionType:
    """A copy that finds `values` under those names."""
    code = function.__code__
    own = zip(code.co_freevars, function.__closure__ or (), strict=True)
    cells = tuple(CellType(values[name]) if name in values else cell for name, cell in own)
    outer = {name: value for name, value in values.items() if name not in code.co_freevars}
    scope = function.__globals__ | outer if outer else function.__globals__
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_hidden(value: Any) -> bool:
    """torch.compile does not show what is in a closure that the compiled code itself has made."""
    if isinstance(value, tuple | list):
        return any(map(is_hidden, value))
    if isinstance(value, functools.partial):
        return is_hidden([value.func, *value.args, *value.keywords.values()])
    return _is_made_here(value) and (bool(value.__code__.co_freevars) or _names_tensors(value))


def _is_made_here(value: Any) -> bool:
    try:
        _ = value.__closure__ if isinstance(value, FunctionType) else None
    except AttributeError:  # torch.compile answers hasattr from the type alone
        return True
    return False


def packed(value: Any, depth: int = 0) -> Any:
    """torch.compile traces this, and so guards on each piece that it reads."""
    if value is None or isinstance(value, torch.Tensor | int | float | str):
        return value
    if isinstance(value, tuple | list):
        parts = [packed(part, depth) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, functools.partial):
        return _PARTIAL, packed((value.func, value.args, list(value.keywords.items())), depth)
    if isinstance(value, MethodType):
        handle = _handle_of_method(value.__self__, id(value.__self__), value.__name__)
    elif _is_made_here(value):
        handle = _handle_of(value, None)
    elif (
        isinstance(value, FunctionType)
        and depth < _DEEPEST
        and not settings.is_from_a_library(value)
    ):
        return _packed_function(value, depth + 1)
    elif callable(value) or depth:
        handle = _handle_of(value, id(value))
    else:
        return value
    return _OBJECT, handle, settings.plain_values(getattr(_routes, handle))


def _packed_function(function: Any, depth: int) -> tuple[Any, ...]:
    code, home = function.__code__, sys.modules[function.__module__]
    handle = _handle_of_code(code, function.__module__)
    contents = [cell.cell_contents for cell in function.__closure__ or ()]
    named, routes = (
        dict(zip(code.co_freevars, contents, strict=True)),
        list(getattr(_routes, handle)),
    )
    for is_global, name, steps in _names_read(code):
        if is_global and isinstance(getattr(home, name, None), torch.Tensor):
            named[name] = getattr(home, name)
        elif steps and not is_global and name in named:
            routes.append((named[name], steps))
    keywords = function.__kwdefaults__ or {}
    pieces = packed((list(named.items()), function.__defaults__, list(keywords.items())), depth)
    return _FUNCTION, handle, settings.plain_values(routes), pieces


def unpacked(value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return value
    kind = value[0] if value and isinstance(value[0], str) else None
    if kind == _OBJECT:
        return _kept[value[1]]
    if kind == _PARTIAL:
        function, args, keywords = unpacked(value[1])
        return functools.partial(function, *args, **dict(keywords))
    if kind == _FUNCTION:
        named, defaults, keywords = unpacked(value[3])
        function = rebound(_kept[value[1]], dict(named))
        function.__defaults__, function.__kwdefaults__ = defaults, dict(keywords) or None
        return function
    return (list if isinstance(value, list) else tuple)(map(unpacked, value))


def _keep(handle: str, value: Any) -> str:
    _kept[handle] = value
    setattr(_routes, handle, settings.routes_of(value) if callable(value) else [])
    return handle


@_run_while_tracing
def _handle_of(value: Any, guarded: int | None) -> str:
    return _keep(f"at_{id(value)}", value)


@_run_while_tracing
def _handle_of_method(owner: Any, guarded: int, name: str) -> str:
    return _keep(f"{name}_at_{id(owner)}", getattr(owner, name))


@_run_while_tracing
def _handle_of_code(code: CodeType, module: str) -> str:
    cells = tuple(CellType(None) for _ in code.co_freevars)
    return _keep(f"at_{id(code)}", FunctionType(code, vars(sys.modules[module]), closure=cells))


@_run_while_tracing
def _names_read(code: CodeType) -> tuple[Any, ...]:
    return tuple(settings.names_read(code))


@_run_while_tracing
def _names_tensors(function: Any) -> bool:
    return bool(tensors_named(function))
