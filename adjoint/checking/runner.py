"""Runs tensor expressions on NumPy arrays through plain, unscheduled TVM."""

from collections.abc import Mapping, Sequence

import numpy as np
import tvm
from tvm import te

from adjoint.checking import float64
from adjoint.graph import Graph
from adjoint.ir.evaluate import Array, shape_at
from adjoint.ir.expr import Expr, is_float, numpy_dtype
from adjoint.ir.stage import equations_in


class Runner:
    """`outputs` as a function of `arguments`. With `widen`, in float64 if the graph allows it."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[te.Tensor],
        outputs: Sequence[te.Tensor],
        sizes: Mapping[Expr, int],
        widen: bool = False,
    ) -> None:
        stages = graph.stages_behind(outputs)
        sources, results = ([graph.tensor(t) for t in ts] for ts in (arguments, outputs))
        computed = [*results, *(tensor for stage in stages for tensor in stage.outputs)]
        if widen and all(map(float64.can_widen, stages)):
            images = {source: float64.widened(source) for source in sources}
            for argument, image in zip(arguments, images.values(), strict=True):
                graph.importer.bind(te.placeholder(argument.shape, image.dtype), image)
            for stage in equations_in(stages):
                float64.add_widened(graph, stage, images)
            sources, results = ([images[t] for t in ts] for ts in (sources, results))
            computed = results

        self.float_types = {tensor.dtype for tensor in computed if is_float(tensor.dtype)}
        self.argument_types = [numpy_dtype(source.dtype) for source in sources]
        copies = [graph.copy(result.name, result, result.dtype) for result in results]
        variables = graph.importer.sizes
        function = te.create_prim_func([*map(graph.export, sources + copies), *variables])
        self._function = tvm.compile(function, "llvm")
        self._sizes = [sizes[size] for size in variables.values()]
        self._outputs = [tvm.runtime.empty(shape_at(t, sizes), t.dtype) for t in results]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The outputs, as float64."""
        typed = zip(arrays, self.argument_types, strict=True)
        inputs = [tvm.runtime.tensor(np.asarray(array, dtype)) for array, dtype in typed]
        self._function(*inputs, *self._outputs, *self._sizes)
        return [output.numpy().astype(np.float64) for output in self._outputs]
