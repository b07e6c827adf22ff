"""A function of tensor expressions, traced for each kind of call that it gets."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, overload

import torch
from tvm import te

from tuner.autograd.tracing import traced
from tuner.files import PathLike
from tuner.host import private_torch
from tuner.pytorch import arguments, functions, portable, settings
from tuner.pytorch.kernels import Logbook
from tuner.pytorch.library import Lease, LibraryOperator, as_arguments, hidden_from_dynamo
from tuner.pytorch.shapes import Dim, Shapes, Trace, Traces
from tuner.runtime.kernel import Kernel

Formula = Callable[..., Any]
Dynamic = Mapping[str, Sequence[int] | Mapping[int, str]]

_MOST_SHAPES = 4096

_operators: weakref.WeakValueDictionary[str, Operator] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class _Route(NamedTuple):
    operator: LibraryOperator
    trace: Trace


class Operator:
    """What `op` makes: a differentiable function of torch tensors."""

    __qualname__: str

    def __init__(
        self, formula: Formula, log: PathLike | None, autocast: str, dynamic: Dynamic | None = None
    ) -> None:
        if not callable(formula):
            raise TypeError(f"op decorates a function of te.Tensors, not {type(formula).__name__}")
        if autocast not in ("float32", "lower"):
            raise ValueError(f"autocast must be 'float32' or 'lower', not {autocast!r}")
        self.__name__ = self.__qualname__ = type(formula).__name__
        functools.update_wrapper(self, formula, updated=())
        self._formula, self._options = formula, (log, autocast, dynamic)
        self._logbook, self._lower, self._dynamic = Logbook(log), autocast == "lower", dynamic or {}
        self._parameters = list(inspect.signature(formula).parameters.values())
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        for name in set(self._dynamic).difference(p.name for p in self._parameters):
            if not takes_any:
                raise ValueError(f"dynamic names {name!r}, which is no argument of {self.__name__}")
        self._kinds: dict[Any, Traces] = {}
        self._operators: dict[int, LibraryOperator] = {}  # by the id of a trace
        self._calls: dict[Any, _Route] = {}
        self._tracing = threading.RLock()
        self._routes: list[settings.Route] = []
        self._lease = Lease()
        # A string is a constant to torch.compile, which guards on it.
        self._handle = str(next(_serial_numbers))
        _operators[self._handle] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._call(args, kwargs)
        # torch.compile does not look into a formula, but guards on what it sees read here.
        _find_routes(self._handle)
        seen, values = settings.plain_values(self._routes), [*args, *kwargs.values()]
        if functions.is_hidden(values):
            return _outside_the_graph(self, args, kwargs)
        return _compiled_call(self._handle, seen, tuple(kwargs), *functions.packed(values))

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        (operator, trace), tensors = self._resolve(args, kwargs)
        if torch.compiler.is_exporting():
            results: Sequence[torch.Tensor] = portable.exported_call(trace.forward, tensors)
        else:
            results = operator(*tensors)
        return results[0] if trace.single else tuple(results[: operator.output_count])

    def __repr__(self) -> str:
        return f"<Operator {self.__name__}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Operator:
        """That of a function is shared. That of a method goes with its object."""
        if isinstance(self._formula, FunctionType):
            return self
        return Operator(copy.deepcopy(self._formula, memo), *self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        formula = self._formula
        if not isinstance(formula, FunctionType):
            return Operator, (formula, *self._options)
        return _unpickled, (
            formula.__module__,
            self.__qualname__,
            portable.code_of(formula),
            self._options,
        )

    @property
    def kernels(self) -> list[Kernel]:
        """Those compiled so far: each forward kernel, followed by its backward kernels."""
        families = (operator.family() for operator in self._operators.values())
        return [k for each in itertools.chain(*families) for k in each.kernels.compiled.values()]

    def library_call(self, *args: Any, **kwargs: Any) -> tuple[Any, tuple[torch.Tensor, ...]]:
        """The `torch.library` operator that serves this call, and its arguments."""
        route, tensors = self._resolve(args, kwargs)
        return route.operator.overload, as_arguments(tensors)

    def tune(
        self,
        *args: Any,
        trials: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        """Tunes the kernels of this call, within one budget: the forward kernel, and the backward
        kernel for the tensors that require a gradient. Later calls use the winners."""
        (operator, _), tensors = self._resolve(args, kwargs)
        operator.tune(tensors, trials, seconds, seed)

    def _resolve(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[_Route, list[torch.Tensor]]:
        values = [*args, *kwargs.values()]
        if not (tensors := arguments.tensors_in(values)):
            raise TypeError(f"{self.__name__} needs at least one torch tensor among its arguments")
        if private_torch.is_autocast_on():
            tensors = [arguments.autocasted(tensor, self._lower) for tensor in tensors]
            values = arguments.replaced(values, iter(tensors))
        # A transform makes its own backward passes, for which nothing is saved.
        recording = torch.is_grad_enabled() and not private_torch.is_transforming()
        shapes = tuple([tensor.shape for tensor in tensors])
        try:
            kind = arguments.key_of(values, recording), *kwargs, settings.state_of(self._routes)
            return self._calls[kind, shapes], tensors
        except (KeyError, TypeError):  # torch.compile's symbolic sizes have no hash
            with self._tracing:
                return self._route(values, list(kwargs), shapes, recording), tensors

    def _route(
        self, values: list[Any], keywords: list[str], shapes: Shapes, recording: bool
    ) -> _Route:
        values = arguments.as_constant(values, self.__name__)
        tensors, self._routes = arguments.tensors_in(values), settings.routes_of(self._formula)
        kind = arguments.key_of(values, recording), *keywords, settings.state_of(self._routes)
        count, device = len(values) - len(keywords), tensors[0].device
        owners = self._owners(values, keywords)
        names = [
            name + f"{owners[:n].count(name)}" * (owners.count(name) > 1)
            for n, name in enumerate(owners)
        ]
        if kind not in self._kinds:
            if device.type not in ("cpu", "meta", "cuda"):
                raise ValueError(f"{self.__name__} runs on cpu and cuda tensors, not on {device}")
            for tensor, name in zip(tensors, names, strict=True):
                arguments.check(tensor, name, device)
            self._kinds[kind] = Traces(names, self._declared(owners, shapes))

        def formula(extents: list[list[Any]]) -> tuple[list[te.Tensor], Any]:
            dtypes = (str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
            inputs = list(map(te.placeholder, extents, dtypes, names))
            given = arguments.replaced(values, iter(inputs))
            named = dict(zip(keywords, given[count:], strict=True))
            return inputs, traced(self._formula, *given[:count], **named)

        trace = self._kinds[kind].serving(shapes, formula)
        if id(trace) not in self._operators:
            wanted = tuple(n for n, x in enumerate(tensors) if x.requires_grad and recording)
            forward = trace.forward.planned_for(self._kinds[kind].typical_sizes(trace))
            self._operators[id(trace)] = LibraryOperator(
                self.__name__, forward, wanted, device, self._logbook, self._lease
            )
        route = _Route(self._operators[id(trace)], trace)
        if all(isinstance(size, int) for shape in shapes for size in shape):
            if len(self._calls) >= _MOST_SHAPES:
                self._calls.clear()
            self._calls[kind, shapes] = route
        return route

    def _owners(self, values: list[Any], keywords: list[str]) -> list[str]:
        """For each tensor, the name of the argument that it is in."""
        places = [p for p in self._parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        last = [p.name for p in places[-1:]] or ["x"]
        positional = itertools.chain((p.name for p in places), itertools.cycle(last))
        names = [*itertools.islice(positional, len(values) - len(keywords)), *keywords]
        pairs = zip(names, values, strict=True)
        return [name for name, value in pairs for _ in arguments.tensors_in([value])]

    def _declared(self, owners: list[str], shapes: Shapes) -> dict[Dim, str | None]:
        declared: dict[Dim, str | None] = {}
        for n, (name, shape) in enumerate(zip(owners, shapes, strict=True)):
            for dim in (dims := self._dynamic.get(name, ())):
                if not -len(shape) <= dim < len(shape):
                    raise ValueError(f"{name!r} has no dimension {dim} to be dynamic")
                declared[n, dim % len(shape)] = dims[dim] if isinstance(dims, Mapping) else None
        return declared


@overload
def op(
    formula: Formula,
    /,
    *,
    log: PathLike | None = ...,
    autocast: str = ...,
    dynamic: Dynamic | None = ...,
) -> Operator: ...
@overload
def op(
    *, log: PathLike | None = ..., autocast: str = ..., dynamic: Dynamic | None = ...
) -> Callable[[Formula], Operator]: ...
def op(
    formula: Formula | None = None,
    /,
    *,
    log: PathLike | None = None,
    autocast: str = "float32",
    dynamic: Dynamic | None = None,
) -> Operator | Callable[[Formula], Operator]:
    """Turns a function of `te.Tensor`s into a differentiable function of torch tensors.

    log:       the tuning log that kernels are compiled from, and that `tune` appends to.
    autocast:  what tensors become under `torch.autocast`: "float32", or the "lower" precision.
    dynamic:   dimensions to make symbolic from the first call, by argument: `{"x": [0]}`, or
               `{"x": {0: "batch"}}` to name them. Any other becomes so once it changes.
    """
    decorate = functools.partial(Operator, log=log, autocast=autocast, dynamic=dynamic)
    return decorate if formula is None else decorate(formula)


def _unpickled(module: str, name: str, code: bytes | None, options: tuple[Any, ...]) -> Operator:
    found = portable.by_name_or_code(module, name, code)
    return found if isinstance(found, Operator) else Operator(found, *options)


_outside_the_graph = hidden_from_dynamo(
    Operator._call, reason="make a closure that goes to an operator outside the compiled code"
)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _compiled_call(
    handle: str, seen: tuple[Any, ...], keywords: tuple[str, ...], *given: Any
) -> Any:
    # A number that has changed is symbolic by now, and must become a constant again.
    _, values = functions.unpacked(
        arguments.as_constant([seen, given], _operators[handle].__name__)
    )
    count = len(values) - len(keywords)
    return _operators[handle]._call(
        values[:count], dict(zip(keywords, values[count:], strict=True))
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_routes(handle: str) -> None:
    _operators[handle]._routes = settings.routes_of(_operators[handle]._formula)
