"""Tensor graphs as index equations."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import te

from adjoint.arguments import tensor_list
from adjoint.ir.expr import Tensor
from adjoint.ir.text import format_node
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.private import outputs_of
from adjoint.ir.tvm.walks import body_of, producers_first


def equations(tensors: te.Tensor | Sequence[te.Tensor], given: Sequence[te.Tensor] = ()) -> str:
    """One equation for each tensor behind `tensors`, producers first, each with its own name.

    Placeholders and `given` tensors are only declared. Pass the forward output as `given` to
    see a gradient without the stages that computed it.
    """
    roots, given = tensor_list(tensors, "tensors"), tensor_list(given, "given")
    importer, names = Importer(scalars=True), set[str]()
    renamed: set[Tensor] = set()

    def declare(tensor: te.Tensor) -> Tensor | None:
        """Gives `tensor` a name of its own, unless it has one already."""
        if (imported := importer.tensor(tensor)) in renamed:
            return None
        name, count = imported.name, 1
        while name in names:
            count += 1
            name = f"{imported.name}_{count}"
        names.add(name)
        importer.bind(tensor, unique := replace(imported, name=name))
        renamed.add(unique)
        return unique

    ops = producers_first(roots, given)
    sources = [op.output(0) for op in ops if isinstance(op, te.PlaceholderOp)] + given
    lines = [f"{t.name}: {_type(t)}" for t in map(declare, sources) if t]
    for op in ops:
        inner = body_of(op) if isinstance(op, te.ScanOp) else []
        for tensor in (tensor for each in (op, *inner) for tensor in outputs_of(each)):
            declare(tensor)
        for stage in importer.stages(op):
            first, *rest = format_node(stage).split("\n")
            lines += [f"{first}  # {', '.join(map(_type, stage.outputs))}", *rest]
    return "\n".join(lines)


def _type(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
