"""What a GPU's backward pass must compute again, because a saved copy would not match.

A chain subtracts a row's maximum before it is rounded to 16 bits. A backward pass that was handed
the rounded maximum, and the sum that goes with the unrounded one, would be off by their difference.
"""

from collections.abc import Iterable
from typing import Any

from adjoint.ir.expr import HALVES
from adjoint.ir.stage import equations_in
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.walks import TensorKey, sources_of, tensor_key


def shifted_by_a_maximum(operators: Iterable[Any], importer: Importer) -> set[TensorKey]:
    """Each 16-bit maximum of a contraction's results, and what follows up to the next one."""
    scores, shifted = set[TensorKey](), set[TensorKey]()
    for op in operators:
        sources = set(map(tensor_key, sources_of(op)))
        results = [tensor_key(op.output(n)) for n in range(op.num_outputs)]
        reduction = next((s for s in equations_in(importer.stages(op)) if s.reducer), None)
        kind = reduction.reducer.kind if reduction and reduction.reducer else None
        if (
            reduction
            and kind == "sum"
            and sum(not r.vars.isdisjoint(reduction.reduce_axes) for r in reduction.reads) > 1
        ):
            scores.update(results)
        elif sources & shifted or (
            kind == "max" and sources & scores and str(op.output(0).dtype) in HALVES
        ):
            shifted.update(results)
        elif kind is None and sources & scores:
            scores.update(results)
    return shifted
