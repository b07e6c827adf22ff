"""A function of tensor expressions, traced for each kind of call that it gets."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch.autograd import forward_ad
from tvm import te

from tuner.autograd.passes import Pass
from tuner.autograd.tracing import traced
from tuner.autograd.training_step import listed_outputs
from tuner.files import PathLike
from tuner.host import private_torch
from tuner.pytorch import settings
from tuner.pytorch.library import Lease, LibraryOperator, as_arguments
from tuner.runtime.kernel import Kernel
from tuner.search.budget import split

Formula = Callable[..., Any]

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_FORWARD_SHARE = 1 / 3  # of a tuning budget

_operators: weakref.WeakValueDictionary[str, Operator] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class _Trace(NamedTuple):
    operator: LibraryOperator
    single: bool  # whether the formula returned a tensor, and not a sequence


class Operator:
    """What `op` makes: a differentiable function of torch tensors."""

    __qualname__: str

    def __init__(self, formula: Formula, log: PathLike | None, autocast: str) -> None:
        if not callable(formula):
            raise TypeError(f"op decorates a function of te.Tensors, not {type(formula).__name__}")
        if autocast not in ("float32", "lower"):
            raise ValueError(f"autocast must be 'float32' or 'lower', not {autocast!r}")
        self.__name__ = self.__qualname__ = type(formula).__name__
        functools.update_wrapper(self, formula, updated=())
        self._formula, self._log, self._autocast = formula, log, autocast
        self._traces: dict[Any, _Trace] = {}
        self._tracing = threading.Lock()
        self._routes: list[settings.Route] = []
        self._lease = Lease()
        # A string is a constant to torch.compile, which guards on it.
        self._handle = str(next(_serial_numbers))
        _operators[self._handle] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        seen = self._guarded_settings() if torch.compiler.is_dynamo_compiling() else ()
        return _call(self._handle, seen, *args, **kwargs)

    def _guarded_settings(self) -> tuple[Any, ...]:
        """torch.compile does not look into a formula, but guards on what it sees read here."""
        _find_routes(self._handle)
        values = [settings.follow(start, steps) for start, steps in self._routes]
        values = [list(v.values()) if isinstance(v, dict) else v for v in values]
        parts = [part for v in values for part in (v if isinstance(v, tuple | list) else [v])]
        return tuple(
            [part for part in parts if part is None or isinstance(part, int | float | str)]
        )

    def __repr__(self) -> str:
        return f"<Operator {self.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """That of a function is shared and named. That of a method goes with its object."""
        if isinstance(self._formula, FunctionType):
            return self.__qualname__
        return Operator, (self._formula, self._log, self._autocast)

    @property
    def kernels(self) -> list[Kernel]:
        """Those compiled so far: each forward kernel, followed by its backward kernels."""
        families = (trace.operator.family() for trace in self._traces.values())
        return [k for each in itertools.chain(*families) for k in each.kernels.compiled.values()]

    def library_call(self, *args: Any, **kwargs: Any) -> tuple[Any, tuple[torch.Tensor, ...]]:
        """The `torch.library` operator that serves this call, and its arguments."""
        trace, tensors = self._resolve(args, kwargs)
        return trace.operator.overload, as_arguments(tensors)

    def tune(
        self,
        *args: Any,
        trials: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        """Tunes the kernels of this call, within one budget: the forward kernel, and the backward
        kernel for the tensors that require a gradient. Later calls like it use the winners."""
        (forward, _), tensors = self._resolve(args, kwargs)
        share = _FORWARD_SHARE if forward.wanted else 1
        first, rest = split(trials, seconds, [share, 1 - share])
        forward.kernels.tune(tensors, seed=seed, **first)
        if not forward.wanted:
            return
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            results = forward(*tensors)
            heads = [torch.randn(y.shape, generator=generator).to(y) for y in results]
            kept = forward.kept([*tensors, *results], forward.wanted)
            backward, arguments = forward.backward_call(kept, heads, forward.wanted)
        backward.kernels.tune(arguments, seed=seed, **rest)

    def _resolve(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Trace, list[torch.Tensor]]:
        values = [*args, *kwargs.values()]
        first = next((value for value in values if isinstance(value, torch.Tensor)), None)
        if first is None:
            raise TypeError(f"{self.__name__} needs at least one torch tensor among its arguments")
        if private_torch.is_autocast_on():
            values = list(map(self._autocasted, values))
        if private_torch.is_forward_mode_on():
            self._refuse_tangents(values)
        try:
            trace = self._traces.get((_key(values, kwargs), settings.state_of(self._routes)))
        except TypeError:  # torch.compile's symbolic sizes have no hash
            trace = None
        if trace is None:
            with self._tracing:
                constants = [self._specialised(value) for value in values]
                self._routes = settings.routes_of(self._formula)
                call = _key(constants, kwargs, lambda shape: tuple(map(int, shape)))
                key = call, settings.state_of(self._routes)
                if key not in self._traces:
                    self._traces[key] = self._trace(constants, list(kwargs), first.device)
                trace = self._traces[key]
        return trace, [value for value in values if isinstance(value, torch.Tensor)]

    def _autocasted(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.dtype not in _FLOATS[:3]:
            return value
        if not torch.is_autocast_enabled(device := value.device.type):
            return value
        lower = self._autocast == "lower"
        return value.to(torch.get_autocast_dtype(device) if lower else torch.float32)

    def _refuse_tangents(self, values: Sequence[Any]) -> None:
        """PyTorch would silently drop them."""
        tensors = (value for value in values if isinstance(value, torch.Tensor))
        if any(dual.tangent is not None for dual in map(forward_ad.unpack_dual, tensors)):
            raise NotImplementedError(
                f"{self.__name__} has no forward-mode derivative: "
                "use torch.autograd.functional.jvp, which works by reverse mode"
            )

    def _specialised(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return int(value) if isinstance(value, torch.SymInt) else float(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, tuple | list) and not any(map(torch.is_tensor, value)):
            return (list if isinstance(value, list) else tuple)(map(self._specialised, value))
        if value is None or isinstance(value, torch.Tensor | int | float | str):
            return value
        raise TypeError(
            f"{self.__name__} got a {type(value).__name__}: pass each tensor as an argument of its "
            "own, and constants as numbers, strings, None, or tuples or lists of those"
        )

    def _trace(self, values: list[Any], keywords: list[str], device: torch.device) -> _Trace:
        if device.type not in ("cpu", "meta", "cuda"):
            raise ValueError(f"{self.__name__} runs on cpu and cuda tensors, not on {device}")
        count = len(values) - len(keywords)
        names = itertools.chain(inspect.signature(self._formula).parameters, itertools.repeat("x"))
        arguments = [
            _placeholder(value, name, device) if isinstance(value, torch.Tensor) else value
            for value, name in zip(
                values, [*itertools.islice(names, count), *keywords], strict=True
            )
        ]
        named = dict(zip(keywords, arguments[count:], strict=True))
        returned = traced(self._formula, *arguments[:count], **named)
        inputs = [argument for argument in arguments if isinstance(argument, te.Tensor)]
        tensors = (value for value in values if isinstance(value, torch.Tensor))
        wanted = tuple(
            n for n, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()
        )
        forward = Pass(inputs, listed_outputs(returned))
        target = str(device) if device.type == "cuda" else "llvm"
        operator = LibraryOperator(self.__name__, forward, wanted, target, self._log, self._lease)
        return _Trace(operator, isinstance(returned, te.Tensor))


@overload
def op(formula: Formula, /, *, log: PathLike | None = ..., autocast: str = ...) -> Operator: ...
@overload
def op(*, log: PathLike | None = ..., autocast: str = ...) -> Callable[[Formula], Operator]: ...
def op(
    formula: Formula | None = None, /, *, log: PathLike | None = None, autocast: str = "float32"
) -> Operator | Callable[[Formula], Operator]:
    """Turns a function of `te.Tensor`s into a differentiable function of torch tensors.

    log:       the tuning log that kernels are compiled from, and that `tune` appends to.
    autocast:  what tensors become under `torch.autocast`: "float32", or the "lower" precision.
    """
    decorate = functools.partial(Operator, log=log, autocast=autocast)
    return decorate if formula is None else decorate(formula)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(handle: str, seen: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    if seen:
        _operators[handle]._specialised(seen)  # so that a number that changed stays a constant
    (operator, single), tensors = _operators[handle]._resolve(args, kwargs)
    results = operator(*tensors)
    return results[0] if single else results[: operator.output_count]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_routes(handle: str) -> None:
    _operators[handle]._routes = settings.routes_of(_operators[handle]._formula)


def _key(
    values: Sequence[Any], kwargs: dict[str, Any], sizes: Callable[[Any], Any] = tuple
) -> tuple[Any, ...]:
    """Constants go by their repr, as 1 == 1.0 == True and 0.0 == -0.0."""
    recording = torch.is_grad_enabled()
    described = [
        (sizes(value.shape), value.dtype, value.device, recording and value.requires_grad)
        if isinstance(value, torch.Tensor)
        else repr(value.item() if isinstance(value, np.generic) else value)
        for value in values
    ]
    return *described, tuple(kwargs)


def _placeholder(tensor: torch.Tensor, name: str, device: torch.device) -> te.Tensor:
    if tensor.dtype not in _FLOATS + _INTEGERS or tensor.layout != torch.strided:
        raise TypeError(f"{name!r} must be dense and real, not {tensor.layout} of {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name!r} is on {tensor.device}, but the first tensor is on {device}")
    shape = [int(extent) for extent in tensor.shape]
    return te.placeholder(shape, str(tensor.dtype).removeprefix("torch."), name)
