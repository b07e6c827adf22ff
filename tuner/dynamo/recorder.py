"""Runs PyTorch code on fake tensors, and gives each result a `Value`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tuner.dynamo.rules import RULES, Call, decomposition_of
from tuner.dynamo.values import Builder, NotTakenError, Value, name_of
from tuner.host import private_torch

Thunk = Callable[[], Value]


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


class Recorder(private_torch.dispatch_mode()):  # type: ignore[misc]
    """A view is worked out when it is read, and so sees what has been written to its base."""

    def __init__(self, graph: Builder, device: torch.device) -> None:
        super().__init__()
        self._graph, self._device = graph, device
        self._values: Any = WeakIdKeyDictionary()
        self._writable: Any = WeakIdKeyDictionary()
        self.written: list[tuple[torch.Tensor, Thunk]] = []  # with what each held before

    def bind(self, tensor: torch.Tensor, value: Value, writable: bool) -> None:
        self._values[tensor], self._writable[tensor] = lambda: value, writable

    def value(self, tensor: torch.Tensor) -> Value:
        if tensor not in self._values:
            raise NotTakenError("it makes a tensor from Python's data")
        value: Value = self._values[tensor]()
        return value

    def undo(self, count: int) -> None:
        """Takes back all but the first `count` writes."""
        while len(self.written) > count:
            tensor, self._values[tensor] = self.written.pop()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.namespace == "prim" or name.startswith("sym_"):
            return operator(*args, **kwargs)
        if "out" in kwargs or (
            torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name
        ):
            raise NotTakenError("it has out=" if "out" in kwargs else "it draws random numbers")
        if name.endswith("_") and operator.namespace == "aten":
            return self._in_place(operator, args, kwargs)
        rule = RULES.get(operator.__name__) or RULES.get(name)
        decomposed = decomposition_of(operator, name)
        if operator.namespace not in ("aten", "prims") or not (rule or decomposed):
            with self:
                result = operator.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise NotTakenError(f"there is no rule for {operator}")
            return result
        result = operator(*args, **kwargs)
        results = tensors_in(result)
        if any(y.device != self._device or y.layout != torch.strided for y in results):
            raise NotTakenError("it leaves the device, or is sparse")
        if "empty" not in name and any(n == 0 for n in results[0].shape if isinstance(n, int)):
            raise NotTakenError("it is empty")
        if rule:
            thunks = self._by_rule(
                rule, private_torch.in_schema_order(operator, args, kwargs), results
            )
        else:
            thunks = self._by_parts(decomposed, args, kwargs)
        for y, thunk in zip(results, thunks, strict=True):
            converted = functools.partial(self._converted, thunk, name_of(y.dtype))
            self.bind(y, converted(), writable=not operator.is_view)
            if operator.is_view:
                self._values[y] = converted
        return result

    def _converted(self, thunk: Thunk, dtype: str) -> Value:
        return self._graph.cast(thunk(), dtype)

    def _by_rule(self, rule: Any, operands: list[Any], results: list[torch.Tensor]) -> list[Thunk]:
        call = Call(
            self._graph, self._graph.shape(results[0]), name_of(results[0].dtype), tuple(operands)
        )
        known: dict[int, list[Value]] = {}

        def result(n: int) -> Value:
            if len(self.written) not in known:
                known.clear()
                known[len(self.written)] = list(leaves(rule(call, *self._lowered(operands))))
            return known[len(self.written)][n]

        return [functools.partial(result, n) for n in range(len(results))]

    def _lowered(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(self._lowered, value))
        return self.value(value) if isinstance(value, torch.Tensor) else value

    def _by_parts(self, decomposed: Any, args: Any, kwargs: Any) -> list[Thunk]:
        with self:
            parts = decomposed(*args, **kwargs)
        if parts is NotImplemented:
            raise NotTakenError("PyTorch does not decompose this case")
        return [functools.partial(self.value, part) for part in tensors_in(parts)]

    def _in_place(self, operator: Any, args: Any, kwargs: Any) -> torch.Tensor:
        target: torch.Tensor = args[0]
        if not isinstance(target, torch.Tensor) or not self._writable.get(target):
            raise NotTakenError("it writes to a view, or to a tensor from outside its region")
        name, overload = operator.__name__.split(".")
        plain = getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
        if plain is None:
            raise NotTakenError(f"there is no rule for {operator}")
        with self:
            result = plain(*args, **kwargs)
        value = self._graph.cast(self.value(result), name_of(target.dtype))
        self.written.append((target, self._values[target]))
        self.bind(target, value, writable=True)
        return target
