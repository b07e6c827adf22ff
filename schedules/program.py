"""A program: TE inputs and outputs, validated and imported once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import te

from adjoint.ir import index
from adjoint.ir.expr import TRUE, Expr, Tensor, axis, walk
from adjoint.ir.from_te import Importer, producers_first
from adjoint.ir.stage import Opaque, Stage
from adjoint.ir.to_te import extern_like
from schedules.fingerprint import fingerprint


@dataclass(frozen=True, eq=False)
class Program:
    """Stages under positional names. The body of an `Opaque` stage is a PrimFunc here."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    stages: tuple[Stage | Opaque, ...]
    sizes: dict[str, Expr]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]

    @classmethod
    def from_te(cls, inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]) -> Program:
        inputs, outputs = _tensors(inputs, "inputs"), _tensors(outputs, "outputs")
        if not outputs:
            raise ValueError("outputs is empty: list the tensors to compute")
        importer = Importer(anonymous=True)
        given = [importer.tensor(tensor) for tensor in inputs]
        for n, tensor in enumerate(given):
            if tensor in given[:n]:
                raise ValueError(f"{inputs[n].name!r} is listed twice in inputs")

        stages: list[Stage | Opaque] = []
        for op in producers_first(outputs, inputs):
            _check_supported(op)
            for stage in importer.stages(op):
                if isinstance(stage, Stage):
                    _check_bounds(stage, op.name, importer)
                stages.append(_detach(stage, given))

        results: list[Tensor] = []
        for tensor in map(importer.tensor, outputs):
            if tensor in given or tensor in results:
                stages.append(
                    copy_of(tensor, Tensor(f"r{len(results)}", tensor.shape, tensor.dtype))
                )
                tensor = stages[-1].outputs[0]
            results.append(tensor)

        sizes = {}
        for var, size in importer.sizes.items():
            name = var.name
            while name in sizes:
                name += "'"
            sizes[name] = size
        known = {var for t in (*given, *results) for extent in t.shape for var in extent.vars}
        for name, size in sizes.items():
            if size not in known:
                raise ValueError(
                    f"the size {name!r} appears in the shape of no input or output. "
                    "If it is a reduce axis, the stage that uses it must reduce over it"
                )
        names = tuple(t.name for t in inputs), tuple(t.name for t in outputs)
        return cls(tuple(given), tuple(results), tuple(stages), sizes, *names)

    @functools.cached_property
    def key(self) -> str:
        return fingerprint([self.inputs, self.outputs, [_describe(s) for s in self.stages]])

    @property
    def scalar_sizes(self) -> tuple[Expr, ...]:
        """Sizes that TVM cannot read off an argument's shape, so the caller passes them."""
        bare = {extent for tensor in self.inputs + self.outputs for extent in tensor.shape}
        return tuple(size for size in self.sizes.values() if size not in bare)


def copy_of(source: Tensor, target: Tensor) -> Stage:
    axes = tuple(axis(f"i{n}", extent) for n, extent in enumerate(source.shape))
    return Stage((target,), axes, (source[tuple(0 if a.extent.equals(1) else a for a in axes)],))


def _tensors(tensors: Any, role: str) -> list[te.Tensor]:
    if isinstance(tensors, te.Tensor):
        return [tensors]
    listed = list(tensors)
    for n, tensor in enumerate(listed):
        if not isinstance(tensor, te.Tensor):
            raise TypeError(f"{role}[{n}] is a {type(tensor).__name__}, not a te.Tensor")
    return listed


def _check_supported(op: Any) -> None:
    if isinstance(op, te.PlaceholderOp):
        raise ValueError(f"the outputs depend on {op.name!r}, which is missing from inputs")
    if isinstance(op, te.ScanOp):
        raise ValueError(
            f"{op.name!r} is a te.scan, which TVM cannot compile: "
            "write one te.compute per step, or use te.extern"
        )


def _check_bounds(stage: Stage, name: str, importer: Importer) -> None:
    """Refuses an unguarded affine read that is sure to leave its tensor: the shapes do not fit."""
    if stage.where is not TRUE or any(a.extent.equals(0) for a in stage.axes + stage.reduce_axes):
        return
    guarded = set(walk(e for e in walk(stage.values) if e.op in ("select", "and", "or")))
    for read in (read for read in stage.reads if read not in guarded):
        for dim, (position, extent) in enumerate(zip(read.args, read.value.shape, strict=True)):
            exact = all(a.is_axis and a.extent.is_const for a in index.terms(position)[0])
            if exact and extent.is_const and (position.lo < 0 or position.hi >= extent.value):
                raise ValueError(
                    f"{name!r} reads {importer.te_tensors[read.value].name!r} at {position.lo} to "
                    f"{position.hi} along dimension {dim}, whose size is {extent.value}"
                )


def _detach(stage: Stage | Opaque, given: list[Tensor]) -> Stage | Opaque:
    """`stage` with no reference to the TE graph, and never writing to an input."""
    outputs = tuple(
        Tensor(f"{t.name}_unused", t.shape, t.dtype) if t in given else t for t in stage.outputs
    )
    if isinstance(stage, Stage):
        return replace(stage, outputs=outputs)
    # input_tensors may repeat a tensor; each occurrence has a buffer of its own.
    fresh = [
        te.placeholder(t.shape, t.dtype, f"x{n}") for n, t in enumerate(stage.op.input_tensors)
    ]
    results = extern_like(stage.op, "opaque", fresh)
    return Opaque(outputs, stage.inputs, te.create_prim_func([*fresh, *results]))


def _describe(stage: Stage | Opaque) -> Any:
    if isinstance(stage, Opaque):
        return [stage.outputs, stage.inputs, tvm_ffi.structural_hash(stage.op, map_free_vars=True)]
    return stage
