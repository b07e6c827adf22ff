"""A kernel's arguments as plain data, and the symbolic sizes that a call implies."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from adjoint.ir.expr import Expr, Tensor
from adjoint.ir.numeric import FUNCTIONS

if TYPE_CHECKING:
    from schedules import Program

Shape = tuple[int, ...]
MAX_SIZE = 2**31 - 1


class SizeFormula(msgspec.Struct, frozen=True):
    op: str
    args: tuple[Extent, ...]


Extent = int | str | SizeFormula
"""A number, the name of a symbolic size, or arithmetic on those."""


class Parameter(msgspec.Struct, frozen=True):
    name: str
    shape: tuple[Extent, ...]
    dtype: str

    def shape_at(self, sizes: Mapping[str, int]) -> Shape:
        return tuple(max(value_of(extent, sizes), 0) for extent in self.shape)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(_format, self.shape))}]"


class Signature(msgspec.Struct, frozen=True):
    """The compiled function takes the inputs, the outputs, then `scalars` as integers."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    sizes: tuple[str, ...] = ()
    scalars: tuple[Extent, ...] = ()
    checks: tuple[str, ...] = ()  # what to say when each check on an index fails

    @classmethod
    def of(cls, program: Program) -> Signature:
        names = {size: name for name, size in program.sizes.items()}

        def parameters(labels: Sequence[str], tensors: Sequence[Tensor]) -> tuple[Parameter, ...]:
            return tuple(
                Parameter(str(label), tuple(_extent(e, names) for e in t.shape), t.dtype)
                for label, t in zip(labels, tensors, strict=True)
            )

        return cls(
            parameters(program.input_names, program.inputs),
            parameters(program.output_names, program.outputs),
            tuple(program.sizes),
            tuple(_extent(size, names) for size in program.scalar_sizes),
            tuple(check.message for check in program.checks if program.raises),
        )

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"

    def label(self, position: int) -> str:
        """How errors name an argument; outputs count on from the inputs."""
        if position < len(self.inputs):
            return f"input {position} ({self.inputs[position].name!r})"
        position -= len(self.inputs)
        return f"out[{position}] ({self.outputs[position].name!r})"

    def bind(
        self, arrays: Sequence[tuple[Shape, str]], given: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """Checks the (shape, dtype) of the leading arguments, and returns every size."""
        sizes = dict(given or {})
        for name, size in sizes.items():
            if name not in self.sizes:
                raise ValueError(f"there is no size {name!r}; the sizes are {list(self.sizes)}")
            if not isinstance(size, numbers.Integral) or not 0 <= size <= MAX_SIZE:
                raise ValueError(f"the size {name!r} must be an int in [0, 2**31), not {size!r}")
            sizes[name] = int(size)
        pairs = list(zip(self.inputs + self.outputs, arrays, strict=False))
        for position, (parameter, (shape, dtype)) in enumerate(pairs):
            if dtype != parameter.dtype:
                raise TypeError(f"{self.label(position)} must be {parameter.dtype}, not {dtype}")
            if len(shape) != len(parameter.shape):
                raise self._wrong_shape(position, shape, sizes)
        _solve([e for p, (shape, _) in pairs for e in zip(p.shape, shape, strict=True)], sizes)
        if unknown := [name for name in self.sizes if name not in sizes]:
            raise ValueError(
                f"no shape fixes the size {unknown[0]!r}: pass sizes={{{unknown[0]!r}: N}}, "
                f"or --size {unknown[0]}=N on the command line"
            )
        for position, (parameter, (shape, _)) in enumerate(pairs):
            if shape != parameter.shape_at(sizes):
                raise self._wrong_shape(position, shape, sizes)
        return sizes

    def _wrong_shape(self, position: int, shape: Shape, sizes: Mapping[str, int]) -> ValueError:
        extents = (self.inputs + self.outputs)[position].shape
        wanted = ", ".join(map(_format, extents)) + "," * (len(extents) == 1)
        known = [
            f"{n} = {size}" for n, size in sizes.items() if any(n in _names(e) for e in extents)
        ]
        where = f" with {', '.join(known)}" if known else ""
        return ValueError(f"{self.label(position)} must have shape ({wanted}){where}, not {shape}")


def value_of(extent: Extent, sizes: Mapping[str, int]) -> int:
    if not isinstance(extent, SizeFormula):
        return sizes[extent] if isinstance(extent, str) else extent
    args = [value_of(arg, sizes) for arg in extent.args]
    if extent.op in ("and", "or"):
        return all(args) if extent.op == "and" else any(args)
    return int(FUNCTIONS[extent.op](*args))


def _solve(equations: list[tuple[Extent, int]], sizes: dict[str, int]) -> None:
    """Adds each size that some dimension fixes as a*size + b. The caller verifies them."""
    equations = sorted(equations, key=lambda equation: isinstance(equation[0], SizeFormula))
    for _ in equations:
        for extent, actual in equations:
            if len(unknown := _names(extent) - sizes.keys()) == 1:
                (name,) = unknown
                low, middle, high = (
                    value_of(extent, sizes | {name: n}) for n in (1000, 1001, 1002)
                )
                if (slope := middle - low) and high - middle == slope:
                    sizes[name] = max(1000 + (actual - low) // slope, 0)
                    break
        else:
            return


def _names(extent: Extent) -> set[str]:
    if isinstance(extent, SizeFormula):
        return set().union(*map(_names, extent.args))
    return {extent} if isinstance(extent, str) else set()


def _extent(expr: Expr, names: Mapping[Expr, str]) -> Extent:
    if expr.op in ("const", "var"):
        return int(expr.value) if expr.is_const else names[expr]
    args = [_extent(arg, names) for arg in expr.args]
    if expr.op != "linear":
        return args[0] if expr.op == "cast" else SizeFormula(expr.op, tuple(args))
    factors, offset = expr.value
    terms = [
        a if c == 1 else SizeFormula("mul", (c, a)) for c, a in zip(factors, args, strict=True)
    ]
    return functools.reduce(
        lambda a, b: SizeFormula("add", (a, b)), terms + [offset] * bool(offset)
    )


def _format(extent: Extent) -> str:
    if not isinstance(extent, SizeFormula):
        return str(extent)
    sign = {"add": " + ", "mul": "*", "floordiv": "//", "floormod": "%"}.get(extent.op)
    if sign is None:
        return f"{extent.op}({', '.join(map(_format, extent.args))})"
    tight = extent.op != "add"
    parts = [
        f"({_format(a)})" if tight and isinstance(a, SizeFormula) else _format(a)
        for a in extent.args
    ]
    return sign.join(parts)
