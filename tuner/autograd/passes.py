"""Forward and backward as separate kernels, and which tensors pass from one to the other."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvm import te

import adjoint
from adjoint.ir.build import cast
from adjoint.ir.expr import HALVES, is_float, size
from adjoint.ir.stage import Node
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.walks import TensorKey, producers_first, sources_of, tensor_key
from schedules.frontend.program import copy_of
from schedules.work import Sizes, arithmetic
from tuner.autograd.shifted import shifted_by_a_maximum

_OPERATIONS_PER_BYTE = 8
"""What it costs to write a byte, hold it and read it back, in a vector lane's operations."""
_SMALL = 2**22  # bytes


@dataclass(frozen=True, eq=False)
class Pass:
    """`outputs` as a function of `inputs`.

    `given` are intermediates that an earlier pass computed. They only spare work: derivatives go
    through them to `inputs`, so a backward pass can itself be differentiated.
    """

    inputs: Sequence[te.Tensor]
    outputs: Sequence[te.Tensor]
    given: Sequence[te.Tensor] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)  # typical of the symbolic ones
    stand_ins: Sequence[tuple[te.Tensor, te.Tensor]] = ()
    """Pairs of which the first hands its gradient, as it is, to the second."""

    def planned_for(self, sizes: Mapping[str, int]) -> Pass:
        return replace(self, sizes=sizes)

    @property
    def arguments(self) -> list[te.Tensor]:
        return [*self.inputs, *self.given]

    @functools.cached_property
    def float_outputs(self) -> tuple[int, ...]:
        return float_positions(self.outputs)

    def backward(self, wanted: Sequence[int], seeded: Sequence[int]) -> Pass:
        """The gradients of the `wanted` inputs, from the inputs that they depend on and then a
        head for each `seeded` output."""
        outputs = [self.outputs[n] for n in seeded]
        heads = [te.placeholder(y.shape, y.dtype, f"{y.name}_head") for y in outputs]
        override = {a: ([b], lambda _, __, head: [head]) for a, b in self.stand_ins}
        targets = [self.inputs[n] for n in wanted]
        gradients = list(adjoint.differentiate(outputs, targets, heads, override))
        inputs = [*read_by(gradients, self.inputs), *heads]
        return replace(self, inputs=inputs, outputs=gradients, given=())

    def without_copies(self) -> tuple[Pass, list[int]]:
        """The pass less the outputs that repeat an argument or each other, as a sum's gradients do.

        The list says where each output then is, among the arguments followed by the new outputs.
        """
        importer = Importer(anonymous=True)
        known: dict[object, int] = {
            (importer.tensor(x), str(x.dtype)): n for n, x in enumerate(self.arguments)
        }
        outputs: list[te.Tensor] = []
        places = []
        for tensor in self.outputs:
            if (key := (_definition(tensor, importer), str(tensor.dtype))) not in known:
                known[key] = len(self.arguments) + len(outputs)
                outputs.append(tensor)
            places.append(known[key])
        return replace(self, outputs=outputs or self.outputs[:1]), places

    def worth_saving(self, backward: Pass, on_gpu: bool) -> list[te.Tensor]:
        """What `backward` needs that does not depend on a head, and is cheaper to keep than to
        compute again. Nothing large that outweighs the inputs and outputs together is kept."""
        costs = _Costs(self, backward, on_gpu)
        cheapest: dict[TensorKey, float] = {}
        for key in costs.tensors:
            cheapest[key] = min(costs.keep(key), costs.compute(key, cheapest))
        chosen = [
            t for key, t in costs.tensors.items() if cheapest[key] == costs.keep(key) < math.inf
        ]
        frontier = _keys(read_by(backward.outputs, chosen, chosen))
        # Each was priced alone, but one may be cheap to compute from another that is kept.
        kept, remaining = [], dict[TensorKey, float]()
        for key, tensor in costs.tensors.items():
            remaining[key] = costs.compute(key, remaining)
            if key in frontier and costs.keep(key) <= remaining[key]:
                kept.append(tensor)
                remaining[key] = 0.0
        return read_by(backward.outputs, kept, kept)


class _Costs:
    """Prices the intermediates of a backward pass that the forward pass could compute."""

    def __init__(self, forward: Pass, backward: Pass, on_gpu: bool) -> None:
        self._importer = Importer()
        self._sizes = Sizes({size(name): value for name, value in forward.sizes.items()})
        self._given = _keys(forward.given)
        self._largest = max(sum(map(self._bytes, [*forward.inputs, *forward.outputs])), _SMALL)
        self._work: dict[TensorKey, float] = {}
        self.tensors: dict[TensorKey, te.Tensor] = {}
        known = _keys(forward.inputs)
        for op in producers_first(backward.outputs):
            if not isinstance(op, te.PlaceholderOp) and _keys(sources_of(op)) <= known:
                work = sum(map(self._operations, self._importer.stages(op)))
                for tensor in map(op.output, range(op.num_outputs)):
                    key = tensor_key(tensor)
                    self.tensors[key], self._work[key] = tensor, work
                    known.add(key)
        operators = dict.fromkeys(tensor.op for tensor in self.tensors.values() if on_gpu)
        self._unfit = shifted_by_a_maximum(operators, self._importer)

    def keep(self, key: TensorKey) -> float:
        held = self._bytes(self.tensors[key])
        if key in self._given:
            return 0.0
        fits = 0 < held <= self._largest and key not in self._unfit
        return _OPERATIONS_PER_BYTE * held if fits else math.inf

    def compute(self, key: TensorKey, sources: dict[TensorKey, float]) -> float:
        """Given what each of the earlier intermediates costs."""
        reads = _keys(sources_of(self.tensors[key].op))
        return self._work[key] + sum(sources.get(read, 0.0) for read in reads)

    def _bytes(self, tensor: te.Tensor) -> int:
        return self._sizes.bytes(self._importer.tensor(tensor))

    def _operations(self, node: Node) -> float:
        if not (stage := node.equation):
            return math.inf
        each = arithmetic(stage.values) + (2 if stage.reducer else 0)
        return self._sizes.points(stage.axes + stage.reduce_axes) * each


def _definition(tensor: te.Tensor, importer: Importer) -> object:
    """The equation or the argument that `tensor` is a copy of, maybe by way of wider floats."""
    dtype = str(tensor.dtype)
    while isinstance(tensor.op, te.ComputeOp) and tensor.op.num_outputs == 1:
        if not (stage := importer.stages(tensor.op)[-1].equation):
            break
        (result,), sources = stage.outputs, sources_of(tensor.op)
        source = importer.tensor(sources[0]) if len(sources) == 1 else None
        is_lossless = source and source.dtype in (dtype, "float32" if dtype in HALVES else dtype)
        if not source or not is_lossless or stage.reducer or source.shape != result.shape:
            return replace(stage, outputs=())
        if stage.values != (cast(copy_of(source, result).values[0], result.dtype),):
            return replace(stage, outputs=())
        tensor = sources[0]
    return importer.tensor(tensor)


def float_positions(tensors: Sequence[te.Tensor]) -> tuple[int, ...]:
    return tuple(n for n, tensor in enumerate(tensors) if is_float(str(tensor.dtype)))


def read_by(
    outputs: Sequence[te.Tensor], candidates: Iterable[te.Tensor], given: Collection[te.Tensor] = ()
) -> list[te.Tensor]:
    """The `candidates` that `outputs` depend on, not looking behind `given`."""
    sources = (t for op in producers_first(outputs, given) for t in sources_of(op))
    used = _keys(sources) | _keys(outputs)
    return [tensor for tensor in candidates if tensor_key(tensor) in used]


def positions(tensors: Iterable[te.Tensor], among: Sequence[te.Tensor]) -> list[int]:
    """Where each of `tensors` stands in `among`; those that are not there are left out."""
    places = {tensor_key(tensor): n for n, tensor in enumerate(among)}
    return [places[key] for key in map(tensor_key, tensors) if key in places]


def _keys(tensors: Iterable[te.Tensor]) -> set[TensorKey]:
    return set(map(tensor_key, tensors))
