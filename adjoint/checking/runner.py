"""Runs tensor expressions on NumPy arrays through plain TVM, or NumPy where there is a scan."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te

from adjoint.checking import float64
from adjoint.graph import Graph
from adjoint.ir.evaluate import Array, shape_at
from adjoint.ir.expr import Expr, is_float, numpy_dtype
from adjoint.ir.interpreter import run_whole
from adjoint.ir.scan import Scan
from adjoint.ir.stage import Node, Opaque, Stage, equations_in
from adjoint.ir.tvm.private import extern_like
from adjoint.ir.tvm.walks import producers_first


def runner_for(
    graph: Graph,
    arguments: Sequence[te.Tensor],
    outputs: Sequence[te.Tensor],
    sizes: Mapping[Expr, int],
    widen: bool = False,
) -> "Runner":
    has_scan = any(isinstance(op, te.ScanOp) for op in producers_first(outputs))
    return (_ScanRunner if has_scan else Runner)(graph, arguments, outputs, sizes, widen)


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


class _ScanRunner(Runner):
    """TVM cannot lower a scan. It still runs the extern operators, one at a time."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[te.Tensor],
        outputs: Sequence[te.Tensor],
        sizes: Mapping[Expr, int],
        widen: bool,
    ) -> None:
        self._nodes, self._known = graph.stages_behind(outputs), dict(sizes)
        self._sources, self._results = (
            [graph.tensor(t) for t in ts] for ts in (arguments, outputs)
        )
        self._externs: dict[Node, Runner] = {}
        for node in (node for node in self._nodes if isinstance(node, Opaque)):
            inputs = [te.placeholder(t.shape, t.dtype) for t in node.op.input_tensors]
            self._externs[node] = Runner(graph, inputs, extern_like(node.op, "f", inputs), sizes)
        self._floats = np.float64 if widen and not self._externs else None
        dtypes = [tensor.dtype for node in self._nodes for tensor in node.outputs]
        self.float_types = {"float64"} if self._floats else set(filter(is_float, dtypes))
        typed = map(float64.widened, self._sources) if self._floats else self._sources
        self.argument_types = [numpy_dtype(tensor.dtype) for tensor in typed]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        typed = map(np.asarray, arrays, self.argument_types)
        known: dict[Any, Any] = self._known | dict(zip(self._sources, typed, strict=True))
        for node in self._nodes:
            if isinstance(node, Stage | Scan):
                run_whole(node, known, self._floats)
            else:
                results = self._externs[node]([known[t] for t in node.inputs])
                known.update(zip(node.outputs, results, strict=True))
        return [known[tensor].astype(np.float64) for tensor in self._results]
