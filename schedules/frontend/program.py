"""A program: TE inputs and outputs, validated and imported once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te

from adjoint.graph import QUADRATIC_TAG
from adjoint.ir.expr import Expr, Tensor, axis
from adjoint.ir.scan import Scan, flattened
from adjoint.ir.stage import Node, Nodes, Opaque, Stage, equations_in
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.private import extern_like
from adjoint.ir.tvm.walks import producers_first
from schedules.fingerprint import fingerprint
from schedules.frontend.bounds import Check, check_of_range, checks_of
from schedules.frontend.externs import replacement_of
from schedules.frontend.top_k import as_reduction


@dataclass(frozen=True, eq=False)
class Program:
    """Stages under positional names. The body of an `Opaque` stage is a PrimFunc here."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    stages: tuple[Node, ...]
    sizes: dict[str, Expr]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    key: str
    checks: tuple[Check, ...]
    states: dict[Tensor, int]  # of the scans, with their initial rows. Earlier stages read them
    quadratic: dict[Tensor, str]  # the results of gradient stages that may be costly, by name
    raises: bool = True  # whether the checks run, on indices and on what masks assume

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

        graph = _Graph(importer, given)
        for op in producers_first(outputs, inputs):
            _check_supported(op)
            graph.add(op)

        results: list[Tensor] = []
        for tensor in map(importer.tensor, outputs):
            if tensor in given or tensor in results:
                copy = copy_of(tensor, Tensor(f"r{len(results)}", tensor.shape, tensor.dtype))
                graph.written.append(copy)
                graph.stages.append(copy)
                (tensor,) = copy.outputs
            results.append(tensor)

        sizes = {}
        for var, size in importer.sizes.items():
            name = var.name
            while name in sizes:
                name += "'"
            sizes[name] = size
        reduce_axes = {iv.var for op in graph.computed for iv in op.reduce_axis}
        for var in reduce_axes.intersection(importer.sizes):
            raise ValueError(
                f"{var.name!r} is a reduce axis, so a stage that uses it must reduce it"
            )
        key = fingerprint([given, results, graph.written])
        names = tuple(t.name for t in inputs), tuple(t.name for t in outputs)
        checks = tuple(graph.checks.values())
        stages = tuple(graph.stages)
        return cls(
            tuple(given),
            tuple(results),
            stages,
            sizes,
            *names,
            key,
            checks,
            graph.states,
            graph.quadratic,
        )

    @property
    def scalar_sizes(self) -> tuple[Expr, ...]:
        """Sizes that TVM cannot read off an argument's shape, so the caller passes them."""
        bare = {extent for tensor in self.inputs + self.outputs for extent in tensor.shape}
        return tuple(size for size in self.sizes.values() if size not in bare)


class _Graph:
    """The stages as the user wrote them, which the key describes, and those that will run."""

    def __init__(self, importer: Importer, given: list[Tensor]) -> None:
        self._importer, self._given = importer, given
        self.written: Nodes = []
        self.stages: Nodes = []
        self.checks: dict[Expr, Check] = {}
        self.computed: list[Any] = []
        self.states: dict[Tensor, int] = {}
        self.quadratic: dict[Tensor, str] = {}

    def add(self, op: Any) -> None:
        self.written += (stages := self._imported(op))
        if replacement := replacement_of(op):
            self._importer.bind(replacement.result, tensor := stages[0].outputs[0])
            ends = [end for end in replacement if end is not None]
            inner = producers_first(ends, op.input_tensors)
            stages = [stage for each in inner for stage in self._imported(each)]
            self._importer.te_tensors[tensor] = op.output(0)  # for its name
        elif stages and (reduction := as_reduction(op, stages[0])):
            stages = list(reduction)
        if op.tag == QUADRATIC_TAG:
            self.quadratic |= {stage.outputs[0]: op.name for stage in stages}
        self.stages += stages

    def _imported(self, op: Any) -> Nodes:
        importer = self._importer
        self.computed += [op] if isinstance(op, te.ComputeOp) else []
        nodes = importer.stages(op)
        checks = [check_of_range(each, importer.name_of) for each in importer.take_overruns()]
        for stage in equations_in(flattened(nodes)):
            name = importer.name_of(stage.outputs[0]) if isinstance(op, te.ScanOp) else op.name
            checks += checks_of(stage, name, importer.name_of, importer.gates)
        for check in checks:
            self.checks.setdefault(check.strays & check.possible, check)
        nodes = [_detach(node, self._given) for node in nodes]
        for scan in (node for node in nodes if isinstance(node, Scan) and node.is_loop):
            self.states |= dict.fromkeys(scan.outputs, scan.first)
        return flattened(nodes)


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


def _detach(stage: Node, given: list[Tensor]) -> Node:
    """`stage` with no reference to the TE graph, and never writing to an input."""
    outputs = tuple(
        Tensor(f"{t.name}_unused", t.shape, t.dtype) if t in given else t for t in stage.outputs
    )
    if not isinstance(stage, Opaque):
        return stage.renamed(dict(zip(stage.outputs, outputs, strict=True)))
    # input_tensors may repeat a tensor; each occurrence has a buffer of its own.
    fresh = [
        te.placeholder(t.shape, t.dtype, f"x{n}") for n, t in enumerate(stage.op.input_tensors)
    ]
    results = extern_like(stage.op, "opaque", fresh)
    return Opaque(outputs, stage.inputs, te.create_prim_func([*fresh, *results]))
