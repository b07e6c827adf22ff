"""A call's arguments: where its tensors are, and a key for everything else."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tuner.pytorch import functions, settings

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value)
        elif callable(value):
            found += functions.tensors_named(value).values()
    return found


def replaced(value: Any, tensors: Iterator[Any]) -> Any:
    """`value` with the next of `tensors` in the place of each of its own."""
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(replaced(v, tensors) for v in value)
    if named := functions.tensors_named(value):
        return functions.rebound(value, {name: next(tensors) for name in named})
    return next(tensors) if isinstance(value, torch.Tensor) else value


def as_constant(value: Any, operator: str) -> Any:
    """With plain numbers in place of NumPy's and of those that torch.compile traces."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(as_constant(v, operator) for v in value)
    if value is None or isinstance(value, torch.Tensor | int | float | str) or callable(value):
        return value
    raise TypeError(
        f"{operator} got a {type(value).__name__}: pass tensors, numbers, strings, None, "
        "functions, or tuples or lists of those"
    )


def key_of(values: Iterable[Any], recording: bool) -> tuple[Any, ...]:
    """All but the sizes. Constants go by their repr, as 1 == 1.0 == True and 0.0 == -0.0."""
    return tuple(
        [
            (value.ndim, value.dtype, value.device, recording and value.requires_grad)
            if isinstance(value, torch.Tensor)
            else _constant_key(value, recording)
            for value in values
        ]
    )


def _constant_key(value: Any, recording: bool) -> Any:
    if isinstance(value, tuple | list):
        return isinstance(value, list), key_of(value, recording)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        raise TypeError("it has no value yet")
    if callable(value):
        return settings.function_key(value), key_of(tensors_in([value]), recording)
    return repr(value.item() if isinstance(value, np.generic) else value)


def autocasted(tensor: torch.Tensor, lower: bool) -> torch.Tensor:
    if tensor.dtype not in _FLOATS[:3] or not torch.is_autocast_enabled(
        device := tensor.device.type
    ):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device) if lower else torch.float32)


def check(tensor: torch.Tensor, name: str, device: torch.device) -> None:
    if tensor.dtype not in _FLOATS + _INTEGERS or tensor.layout != torch.strided:
        raise TypeError(f"{name!r} must be dense and real, not {tensor.layout} of {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name!r} is on {tensor.device}, but the first tensor is on {device}")
