"""Walks over TE graphs. A scan counts as one operation, with its body inside."""

from collections.abc import Iterable
from typing import Any

from tvm import te

TensorKey = tuple[Any, int]


def tensor_key(tensor: te.Tensor) -> TensorKey:
    """A dictionary key for a TE tensor; the tensors themselves cannot be compared when 0-d."""
    return tensor.op, tensor.value_index


def producers_first(outputs: Iterable[te.Tensor], given: Iterable[te.Tensor] = ()) -> list[Any]:
    """The operations behind `outputs` in dependency order, not looking behind `given`."""
    return _Walk().producers_first(outputs, given)


def sources_of(op: Any) -> list[te.Tensor]:
    """What an operation reads. For a scan, that is what its body reads from outside."""
    return _Walk().sources_of(op)


def body_of(op: Any) -> list[Any]:
    """The operations of a scan that depend on its states, in order."""
    return _Walk().body_of(op)


class _Walk:
    def __init__(self) -> None:
        self._scans: dict[Any, list[te.Tensor]] = {}

    def producers_first(
        self, outputs: Iterable[te.Tensor], given: Iterable[te.Tensor]
    ) -> list[Any]:
        stop = {tensor_key(tensor) for tensor in given}
        done: dict[Any, None] = {}
        stack = [(t.op, False) for t in reversed(list(outputs)) if tensor_key(t) not in stop]
        while stack:
            op, expanded = stack.pop()
            if expanded:
                done[op] = None
            elif op not in done:
                stack.append((op, True))
                inputs = reversed(self.sources_of(op))
                stack += [(t.op, False) for t in inputs if tensor_key(t) not in stop]
        return list(done)

    def sources_of(self, op: Any) -> list[te.Tensor]:
        if not isinstance(op, te.ScanOp):
            return list(op.input_tensors)
        if op not in self._scans:
            body = self.body_of(op)
            inside = {*body, *(state.op for state in op.state_placeholder)}
            read = [*op.update, *(tensor for inner in body for tensor in self.sources_of(inner))]
            outside = [*op.init, *(tensor for tensor in read if tensor.op not in inside)]
            self._scans[op] = list({tensor_key(tensor): tensor for tensor in outside}.values())
        return self._scans[op]

    def body_of(self, op: Any) -> list[Any]:
        inside = dict.fromkeys(state.op for state in op.state_placeholder)
        count = len(inside)
        for inner in self.producers_first(op.update, op.state_placeholder):
            if any(source.op in inside for source in self.sources_of(inner)):
                inside[inner] = None
        return list(inside)[count:]
