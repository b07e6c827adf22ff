"""Reverse mode over a graph of tensors."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tvm import te

from adjoint.arguments import one_per_input
from adjoint.cotangent import accumulator, add_up
from adjoint.errors import NotDifferentiableError
from adjoint.graph import Graph
from adjoint.ir import build
from adjoint.ir.expr import Expr, Tensor, const, is_float
from adjoint.ir.scan import Scan
from adjoint.ir.stage import Stage
from adjoint.ir.tvm.walks import body_of, sources_of
from adjoint.operators import STOP_TAG
from adjoint.result import DifferentiationResult, TensorMap
from adjoint.reverse import cancelled_max
from adjoint.reverse.scan_pass import Gradients, Overrides, ScanPass
from adjoint.reverse.stage_pass import backward
from adjoint.rules import registry
from adjoint.rules.batching import apply_rule

_LARGEST_JACOBIAN = 2**29

EdgeRule = Callable[[te.Tensor, te.Tensor, te.Tensor], te.Tensor]
Override = tuple[Sequence[te.Tensor], registry.RuleFunction]


class ReversePass:
    """Sends heads from outputs back to inputs, summing what each tensor's consumers give it."""

    def __init__(
        self,
        graph: Graph,
        prefix: tuple[Expr, ...],
        overrides: Mapping[Tensor, Override] | None = None,
        fdiff: EdgeRule | None = None,
        optimize: bool = True,
    ) -> None:
        self._graph = graph
        self._prefix = prefix
        self._overrides = overrides or {}
        self._fdiff = fdiff
        self._optimize = optimize
        self._reads: Mapping[Tensor, Sequence[Tensor]] = {}  # in a scan's body
        self._sources: dict[Tensor, list[Tensor]] = {}
        self._uses: Counter[Tensor] = Counter()
        self._summands: dict[Tensor, dict[Tensor, Tensor | None]] = {}
        self._identities: set[Tensor] = set()
        self._published: dict[tuple[Tensor, str], te.Tensor] = {}

    def run(
        self, seeds: Sequence[tuple[Tensor, Tensor | None]], inputs: Sequence[Tensor]
    ) -> DifferentiationResult:
        outputs = [output for output, _ in seeds]
        active = self._active(outputs, inputs)
        self._refuse_parts_of_scans([tensor for tensor in inputs if tensor not in active])
        if any(head is None for _, head in seeds):
            self._refuse_huge_jacobians([*inputs, *(t for t in active if t not in outputs)])
        heads: dict[Tensor, list[Tensor]] = {}
        for output, head in seeds:
            heads.setdefault(output, []).append(head or self._identity(output))
            self._uses[output] += 1
        found = self._adjoints(active, heads)
        adjoints = {t: found.get(t) or self._sum(t, []) for t in reversed(active)}
        return self._result(adjoints, inputs, {h for own in heads.values() for h in own})

    def _adjoints(
        self, active: dict[Tensor, None], heads: Mapping[Tensor, Sequence[Tensor]]
    ) -> Gradients:
        """Those that are not zero."""
        cancelled = set() if self._fdiff else self._cancelled_maxima(active, list(heads))
        states: dict[Scan, list[Tensor]] = {}
        for tensor in active:
            if scan := self._scan_of(tensor):
                states.setdefault(scan, []).append(tensor)
        adjoints: Gradients = {}
        for tensor in reversed(active):
            summands = filter(None, self._summands.get(tensor, {}).values())
            if parts := [*heads.get(tensor, ()), *summands]:
                adjoints[tensor] = self._sum(tensor, parts)
            sources, given = [s for s in self._sources[tensor] if s in active], {}
            if scan := self._scan_of(tensor):
                # One reverse scan serves all the states, once each has its whole adjoint.
                own = {state: adjoints[state] for state in states[scan] if state in adjoints}
                if own and sources and tensor is states[scan][0]:
                    given = self._through_scan(scan, own, sources)
            elif parts and sources and tensor not in cancelled:
                given = self._step(tensor, adjoints[tensor], sources)
            for source in sources:
                self._summands.setdefault(source, {})[tensor] = given.get(source)
        return adjoints

    def _scan_of(self, tensor: Tensor) -> Scan | None:
        """The scan that computes `tensor`, unless the caller gave a rule for that."""
        if self._fdiff or tensor in self._overrides or not self._sources.get(tensor, True):
            return None
        is_scan = isinstance(self._graph.export(tensor).op, te.ScanOp)
        return node if is_scan and isinstance(node := self._graph.producer(tensor), Scan) else None

    def _through_scan(self, scan: Scan, heads: Gradients, sources: list[Tensor]) -> Gradients:
        def inner(
            heads: Gradients,
            inputs: list[Tensor],
            reads: Mapping[Tensor, Sequence[Tensor]],
            overrides: Overrides,
        ) -> Gradients:
            step = ReversePass(self._graph, self._prefix, overrides, optimize=self._optimize)
            step._reads = reads
            return step._adjoints(step._active(heads, inputs), {t: [h] for t, h in heads.items()})

        parts: dict[Tensor, list[Tensor]] = {}
        backward = ScanPass(self._graph, scan, heads, self._prefix)
        for source, part in backward.gradients(sources, self._overrides, inner):
            parts.setdefault(source, []).append(part)
        return {source: self._sum(source, own) for source, own in parts.items()}

    def _refuse_parts_of_scans(self, unreached: Sequence[Tensor]) -> None:
        ops = (self._graph.export(tensor).op for tensor in self._sources if unreached)
        for scan in (op for op in ops if isinstance(op, te.ScanOp)):
            inside = [*body_of(scan), *(state.op for state in scan.state_placeholder)]
            for tensor in (t for t in unreached if self._graph.export(t).op in inside):
                raise NotDifferentiableError(
                    f"{tensor.name!r} exists only inside the scan {scan.name!r}: differentiate by "
                    "the scan's result, or add a placeholder of zeros to it and use that"
                )

    def edge(self, tensor: Tensor, head: Tensor | None, source: Tensor) -> te.Tensor:
        """The gradient that flows straight from `tensor` to `source`."""
        gradient = self._step(tensor, head or self._identity(tensor), [source]).get(source)
        return self._publish(gradient or self._sum(source, []), source)

    def _refuse_huge_jacobians(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._prefix else ():
            shape = self._prefix + tensor.shape
            size = math.prod(extent.value for extent in shape if extent.is_const)
            if size >= _LARGEST_JACOBIAN and any(not n.equals(1) for n in self._prefix):
                raise ValueError(
                    f"head was left out, so the adjoint of {tensor.name!r} would be a Jacobian of "
                    f"{size:,} elements, of shape {shape}. Pass head=te.placeholder(output.shape) "
                    "for a vector-Jacobian product, or sum the output to a scalar"
                )

    def _cancelled_maxima(self, active: Iterable[Tensor], outputs: list[Tensor]) -> set[Tensor]:
        consumers: dict[Tensor, list[tuple[int, Tensor]]] = {}
        for rank, tensor in enumerate(active):
            for source in self._sources[tensor]:
                consumers.setdefault(source, []).append((rank, tensor))
        return {
            tensor
            for tensor in active
            if (stage := self._equation(tensor))
            and stage.reducer
            and stage.reducer.kind in ("max", "min")
            and cancelled_max.cancels(stage, consumers, self._equation, outputs)
        }

    def _equation(self, tensor: Tensor) -> Stage | None:
        """The one stage that decides the gradients of the sources of `tensor`, if there is one."""
        if tensor in self._overrides or not self._sources[tensor]:
            return None
        node = self._graph.producer(tensor)
        return None if any(map(self._graph.is_state, node.inputs)) else node.equation

    def _active(self, outputs: Iterable[Tensor], inputs: Sequence[Tensor]) -> dict[Tensor, None]:
        """The float tensors between `inputs` and `outputs`, producers first."""
        requested = set(inputs)
        active: dict[Tensor, None] = {}
        finished: set[Tensor] = set()
        stack = [(output, False) for output in outputs if is_float(output.dtype)]
        while stack:
            tensor, expanded = stack.pop()
            if expanded:
                finished.add(tensor)
                sources = self._sources[tensor]
                self._uses.update(sources)
                if not inputs or tensor in requested or any(s in active for s in sources):
                    active[tensor] = None
            elif tensor not in self._sources:
                self._sources[tensor] = self.float_sources(tensor)
                stack += [(tensor, True), *((s, False) for s in reversed(self._sources[tensor]))]
            elif tensor not in finished:
                raise ValueError(f"override makes {tensor.name!r} depend on itself")
        return active

    def float_sources(self, tensor: Tensor) -> list[Tensor]:
        op = self._graph.export(tensor).op
        if tensor in self._overrides:
            sources = self._overrides[tensor][0]
        elif op.tag == STOP_TAG:
            return []
        elif tensor in self._reads:
            return [source for source in self._reads[tensor] if is_float(source.dtype)]
        else:
            sources = sources_of(op)
        return [t for t in dict.fromkeys(map(self._graph.tensor, sources)) if is_float(t.dtype)]

    def _step(self, tensor: Tensor, head: Tensor, sources: list[Tensor]) -> dict[Tensor, Tensor]:
        """What `tensor` contributes to the adjoint of each of `sources` that gets anything."""
        graph, output = self._graph, self._graph.export(tensor)
        if tensor in self._overrides:
            deps, function = self._overrides[tensor]
            given = function(output, list(deps), self._publish(head, tensor))
            return self._adopt(head, deps, given, sources, f"the override of {tensor.name!r}")
        if self._fdiff:
            deps = [graph.export(source) for source in sources]
            given = [self._fdiff(output, dep, self._publish(head, tensor)) for dep in deps]
            return self._adopt(head, deps, given, sources, f"fdiff at {tensor.name!r}")
        if scan := self._scan_of(tensor):
            return self._through_scan(scan, {tensor: head}, sources)
        if isinstance(output.op, te.ComputeOp):
            names = {source: self._summand_name(source, tensor) for source in sources}
            seed = None if head in self._identities else head
            return backward(graph, tensor, seed, names, self._optimize)
        rule, deps = registry.operator_rule(output), list(output.op.input_tensors)
        given = apply_rule(graph, rule, output, self._publish(head, tensor))
        return self._adopt(head, deps, given, sources, f"the rule for {output.op.name!r}")

    def _summand_name(self, source: Tensor, consumer: Tensor) -> str:
        return f"d_{source.name}" + (f"_from_{consumer.name}" if self._uses[source] > 1 else "")

    def _adopt(
        self, head: Tensor, deps: Sequence[te.Tensor], given: Any, wanted: list[Tensor], rule: str
    ) -> dict[Tensor, Tensor]:
        """Checks and imports the gradients that a user's function gave for `deps`."""
        parts: dict[Tensor, list[Tensor]] = {}
        for dep, gradient in zip(deps, one_per_input(given, len(deps), rule), strict=True):
            source = self._graph.tensor(dep)
            if gradient is None or source not in wanted:
                continue
            if not isinstance(gradient, te.Tensor):
                raise TypeError(f"{rule} gave a {type(gradient).__name__}, not a te.Tensor")
            part, shape = self._graph.tensor(gradient), self._prefix + source.shape
            if part.shape != shape:
                raise ValueError(
                    f"{rule} gave shape {part.shape} for {source.name!r}, which needs {shape}. "
                    "adjoint.collapse_sum_like undoes a broadcast"
                )
            if self._graph.is_gate(head) and not self._graph.is_gate(part):
                part = self._graph.copy(f"d_{source.name}", part, part.dtype, is_gate=True)
            parts.setdefault(source, []).append(part)
        return {source: self._sum(source, own) for source, own in parts.items()}

    def _sum(self, tensor: Tensor, parts: Sequence[Tensor]) -> Tensor:
        name, shape = f"d_{tensor.name}", self._prefix + tensor.shape
        if len(parts) < 2:
            return parts[0] if parts else self._graph.zeros(name, shape, tensor.dtype)
        dtype = accumulator(tensor.dtype)
        return self._graph.compute(
            name,
            shape,
            lambda i: add_up([build.cast(part[i], dtype) for part in parts]),
            is_gate=all(map(self._graph.is_gate, parts)),
        )

    def _identity(self, output: Tensor) -> Tensor:
        rank = len(output.shape)

        def element(axes: tuple[Expr, ...]) -> Expr:
            same = build.all_of(map(build.eq, axes[:rank], axes[rank:]))
            return build.select(same, const(1, output.dtype), 0)

        identity = self._graph.compute(f"d_{output.name}", output.shape * 2, element, rank > 0)
        self._identities.add(identity)
        return identity

    def _publish(self, gradient: Tensor, tensor: Tensor) -> te.Tensor:
        """`gradient` as the caller sees it: in TE, and in the type of `tensor`."""
        if gradient.dtype == tensor.dtype:
            return self._graph.export(gradient)
        if (gradient, tensor.dtype) not in self._published:
            rounded = self._graph.copy(f"{gradient.name}_{tensor.dtype}", gradient, tensor.dtype)
            self._published[gradient, tensor.dtype] = self._graph.export(rounded)
        return self._published[gradient, tensor.dtype]

    def _result(
        self, adjoints: dict[Tensor, Tensor], inputs: Sequence[Tensor], heads: set[Tensor]
    ) -> DifferentiationResult:
        graph = self._graph
        # te.create_prim_func wants every argument to be a tensor of its own.
        taken = heads | set(self._sources)
        for tensor in dict.fromkeys(inputs):
            if tensor not in adjoints:
                adjoints[tensor] = self._sum(tensor, [])
            elif adjoints[tensor] in taken:
                adjoints[tensor] = graph.copy(f"d_{tensor.name}", adjoints[tensor], tensor.dtype)
            taken.add(adjoints[tensor])

        def own(tensor: Tensor) -> te.Tensor:
            return graph.importer.te_tensors[tensor]

        def summands(tensor: Tensor) -> TensorMap[te.Tensor]:
            return TensorMap(
                (own(consumer), self._publish(part or self._sum(tensor, []), tensor))
                for consumer, part in self._summands.get(tensor, {}).items()
            )

        published = {tensor: self._publish(adjoint, tensor) for tensor, adjoint in adjoints.items()}
        return DifferentiationResult(
            [published[tensor] for tensor in inputs],
            TensorMap((own(tensor), adjoint) for tensor, adjoint in published.items()),
            TensorMap((own(tensor), summands(tensor)) for tensor in adjoints),
        )
