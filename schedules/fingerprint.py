"""Keys that are the same in every process and blind to tensor names."""

import dataclasses
import hashlib
from typing import Any

import tvm_ffi

from adjoint.ir.expr import Expr, Tensor, walk
from adjoint.ir.stage import Opaque


def fingerprint(structure: Any) -> str:
    """A digest of nested lists, dataclasses, expressions, tensors and plain values."""
    numbers: dict[Expr | Tensor, int] = {}
    definitions: list[Any] = []

    def define(item: Expr | Tensor, definition: Any) -> None:
        numbers[item] = len(definitions)
        definitions.append(definition)

    def encode(item: Any) -> Any:
        if isinstance(item, Tensor) and item not in numbers:
            define(item, (item.dtype, encode(item.shape)))
        elif isinstance(item, Expr) and item not in numbers:
            for expr in walk([item]):
                if expr not in numbers:
                    define(expr, (expr.op, expr.dtype, encode(expr.value), encode(expr.args)))
        if isinstance(item, Tensor | Expr):
            return f"#{numbers[item]}"
        if isinstance(item, Opaque):
            body = tvm_ffi.structural_hash(item.op, map_free_vars=True)
            return encode([item.outputs, item.inputs, body])
        if dataclasses.is_dataclass(item):
            return [encode(getattr(item, field.name)) for field in dataclasses.fields(item)]
        return [encode(part) for part in item] if isinstance(item, list | tuple) else item

    encoded = encode(structure)
    return hashlib.sha256(repr((definitions, encoded)).encode()).hexdigest()[:24]
