"""One differentiation's two views of the program: the caller's TE tensors, and stages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tvm import te, tirx

from adjoint.errors import NotDifferentiableError
from adjoint.gather import Names
from adjoint.gather.coverage import never_empty
from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, const
from adjoint.ir.scan import Scan
from adjoint.ir.stage import Node, Nodes, Stage, equations_in
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.to_te import Exporter
from adjoint.ir.tvm.walks import producers_first, sources_of

GATE_TAG = "adjoint.gate"
QUADRATIC_TAG = "adjoint.quadratic"
"""A stage that visits every term of a reduction once for each of them."""


class Graph:
    """Imports operations when they are first needed, and exports new stages when they are read.

    The values of `given` tensors are taken as they come, whatever computes them.
    """

    def __init__(self, given: Iterable[te.Tensor] = ()) -> None:
        self.importer = Importer(keep_guards=True, scalars=True)
        self.exporter = Exporter(self.importer)
        self._stages: dict[Tensor, Node] = {}
        self._states: set[Tensor] = set()
        self._tags: dict[Tensor, str] = {}
        self._reliable = {tensor: tensor for tensor in map(self.tensor, given)}

    def tensor(self, tensor: te.Tensor) -> Tensor:
        imported = self.importer.tensor(tensor)
        if imported not in self._tags:
            self._tags[imported] = str(tensor.op.tag)
        return imported

    def producer(self, tensor: Tensor) -> Node:
        """What computes `tensor`, which is no placeholder."""
        if tensor not in self._stages:
            for stage in self.importer.stages(self.importer.te_tensors[tensor].op):
                self._stages.update(dict.fromkeys(stage.outputs, stage))
                self._states.update(t for t in stage.outputs if t not in self.importer.te_tensors)
        return self._stages[tensor]

    def equation(self, tensor: Tensor) -> Stage:
        """What computes `tensor`, which is neither a placeholder nor opaque."""
        (stage,) = equations_in([self.producer(tensor)])
        return stage

    def stages(self, op: Any) -> Nodes:
        """The stages of one of the caller's operations, producers first."""
        if isinstance(op, te.PlaceholderOp):
            return []
        last = [self.producer(self.tensor(op.output(n))) for n in range(op.num_outputs)]
        first = [self._stages[t] for stage in last for t in stage.inputs if self.is_state(t)]
        return list(dict.fromkeys(first + last))

    def stages_behind(self, outputs: Iterable[te.Tensor], given: Iterable[te.Tensor] = ()) -> Nodes:
        return [stage for op in producers_first(outputs, given) for stage in self.stages(op)]

    def is_state(self, tensor: Tensor) -> bool:
        """Whether `tensor` lies inside one of the caller's operations, which has several stages."""
        return tensor in self._states

    def tag(self, tensor: Tensor) -> str:
        return self._tags.get(tensor, "")

    def is_gate(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a gradient that may hold the zeros of branches not taken."""
        return self.tag(tensor) == GATE_TAG

    def add(self, stage: Stage, is_gate: bool = False) -> Tensor:
        self._stages.update(dict.fromkeys(stage.outputs, stage))
        self._tags.update(dict.fromkeys(stage.outputs, GATE_TAG if is_gate else ""))
        return stage.outputs[0]

    def add_tagged(self, stage: Stage, tag: str) -> None:
        self.add(stage)
        self._tags.update(dict.fromkeys(stage.outputs, tag))

    def add_scan(self, scan: Scan, is_gate: bool) -> None:
        self._stages.update(dict.fromkeys(scan.outputs, scan))
        self._tags.update(dict.fromkeys(scan.outputs, GATE_TAG if is_gate else ""))

    def placeholder(self, tensor: Tensor) -> Tensor:
        shape = [self.exporter.expr(extent, {}) for extent in tensor.shape]
        self.importer.bind(te.placeholder(shape, tensor.dtype, tensor.name), tensor)
        return tensor

    def stages_between(
        self, sources: Iterable[Tensor], results: Iterable[Tensor], given: Iterable[Tensor]
    ) -> list[Stage]:
        """Those behind `results` that depend on `sources`, producers first."""
        reached, seen, stages = set(sources), set(given), []
        stack = [(tensor, False) for tensor in results]
        while stack:
            tensor, expanded = stack.pop()
            if expanded and not reached.isdisjoint((node := self.producer(tensor)).inputs):
                if not node.equation:
                    raise NotDifferentiableError(
                        f"a rule for the body of a scan uses the opaque operator {tensor.name!r}: "
                        "write it with te.compute"
                    )
                reached.update(node.outputs)
                stages.append(node.equation)
            elif not expanded and tensor not in seen and not self._is_placeholder(tensor):
                node = self.producer(tensor)
                seen.update(node.outputs)
                stack += [(tensor, True), *((source, False) for source in node.inputs)]
        return stages

    def _is_placeholder(self, tensor: Tensor) -> bool:
        exported = self.importer.te_tensors.get(tensor)
        return exported is not None and isinstance(exported.op, te.PlaceholderOp)

    def add_like(self, stage: Stage, original: Stage, images: dict[Tensor, Tensor]) -> None:
        """Adds a variant of `original`, and notes in `images` which outputs correspond."""
        self.add(stage)
        for old, new in zip(original.outputs, stage.outputs, strict=True):
            images[old], self._tags[new] = new, self.tag(old)

    def compute(
        self,
        name: str,
        shape: Sequence[Expr],
        body: Callable[[tuple[Expr, ...]], Expr],
        is_gate: bool = False,
    ) -> Tensor:
        """Adds an elementwise stage."""
        names = Names()
        axes = tuple(names.axis(f"i{n}", extent) for n, extent in enumerate(shape))
        value = body(axes)
        return self.add(Stage((Tensor(name, tuple(shape), value.dtype),), axes, (value,)), is_gate)

    def zeros(self, name: str, shape: Sequence[Expr], dtype: str) -> Tensor:
        return self.compute(name, shape, lambda _: const(0, dtype), is_gate=True)

    def copy(self, name: str, tensor: Tensor, dtype: str, is_gate: bool = False) -> Tensor:
        is_gate = is_gate or self.is_gate(tensor)
        return self.compute(name, tensor.shape, lambda i: build.cast(tensor[i], dtype), is_gate)

    def export(self, tensor: Tensor) -> te.Tensor:
        exported, stack = self.importer.te_tensors, [tensor]
        while stack:
            if stack[-1] in exported:
                stack.pop()
                continue
            stage = self._stages[stack[-1]]
            stage = stage.renamed({t: self.reliable(t) for t in stage.inputs if t in exported})
            if missing := [source for source in stage.inputs if source not in exported]:
                stack += missing
                continue
            self.exporter.stage(stage, self.tag(stack.pop()))
            self._reliable.update((output, output) for output in stage.outputs)
        return exported[tensor]

    def reliable(self, tensor: Tensor) -> Tensor:
        """`tensor`, or a copy of it if plain TVM would get it wrong.

        TVM drops where= and init=, and never writes an empty reduction. A gradient must not
        inherit those values, so it reads copies that say the same in a form that TVM honours.
        """
        stack = [tensor]
        while stack:
            if stack[-1] in self._reliable:
                stack.pop()
                continue
            op = self.importer.te_tensors[stack[-1]].op
            sources = [self.tensor(source) for source in sources_of(op)]
            if missing := [source for source in sources if source not in self._reliable]:
                stack += missing
                continue
            spoiled = any(self._reliable[source] is not source for source in sources)
            if isinstance(op, te.ComputeOp) and (spoiled or self._tvm_miscompiles(op)):
                self._add_reliable_copies(op)
            else:
                self._reliable[stack[-1]] = stack[-1]
        return self._reliable[tensor]

    def _tvm_miscompiles(self, op: Any) -> bool:
        body = op.body[0]
        if not isinstance(body, tirx.Reduce):
            return False
        if body.init or not (isinstance(body.condition, tirx.IntImm) and body.condition.value):
            return True
        stage = next(equations_in(self.stages(op)))
        return not never_empty(stage.where, stage.axes, stage.reduce_axes)

    def _add_reliable_copies(self, op: Any) -> None:
        copies: dict[Tensor, Tensor] = {}
        for stage in equations_in(self.stages(op)):
            outputs = tuple(replace(tensor) for tensor in stage.outputs)
            self.add_like(replace(stage.reading(copies), outputs=outputs), stage, copies)
        for original, copy in copies.items():
            self._reliable.setdefault(original, copy)
