"""Ways to run tensor expressions and to judge gradients, shared by the tests in this folder."""

import math

import numpy as np
import tvm
from tvm import te

import adjoint
from adjoint.ir.evaluate import evaluate
from adjoint.ir.expr import numpy_dtype, walk
from adjoint.ir.tvm.from_te import Importer
from adjoint.ir.tvm.walks import producers_first


def placeholder(shape, name="x", dtype="float64"):
    return te.placeholder(shape, dtype, name=name)


def shape_of(tensor):
    return tuple(int(extent) for extent in tensor.shape)


def like(array, name="x"):
    return placeholder(array.shape, name, str(array.dtype))


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape))


def compiled(inputs, outputs, arrays, shapes=None):
    """Runs through plain TVM, as a user without this project's scheduler would."""
    function = tvm.compile(te.create_prim_func([*inputs, *outputs]), "llvm")
    shapes = shapes or map(shape_of, outputs)
    blanks = [
        np.full(s, 77, numpy_dtype(str(t.dtype))) for s, t in zip(shapes, outputs, strict=True)
    ]
    typed = [np.array(a, numpy_dtype(str(t.dtype))) for a, t in zip(arrays, inputs, strict=True)]
    buffers = [tvm.runtime.tensor(array) for array in typed + blanks]
    function(*buffers)
    return [buffer.numpy() for buffer in buffers[len(inputs) :]]


def interpreted(inputs, outputs, arrays):
    """Runs in NumPy, which is quicker than compiling and also catches out-of-bounds reads."""
    importer = Importer()
    known = {importer.tensor(t): np.asarray(a) for t, a in zip(inputs, arrays, strict=True)}
    for op in producers_first(outputs):
        for stage in importer.stages(op):
            known |= zip(stage.outputs, _run_stage(stage, known), strict=True)
    return [known[importer.tensor(output)] for output in outputs]


def _run_stage(stage, known):
    shape, box = (tuple(a.extent.value for a in axes) for axes in (stage.axes, stage.reduce_axes))
    grid = zip(stage.axes + stage.reduce_axes, np.indices(shape + box, sparse=True), strict=True)
    nodes = walk(stage.exprs)
    values = dict(zip(nodes, evaluate(nodes, known | dict(grid)), strict=True))
    if math.prod(shape + box):
        _check_bounds(stage, nodes, values, known)
    where, *points = (np.broadcast_to(values[expr], shape + box) for expr in stage.exprs)
    if stage.reducer is None:
        return points
    state = [np.full(shape, value) for value in evaluate(stage.reducer.identity, {})]
    if stage.reducer.kind == "sum":
        return [points[0].sum(tuple(range(len(shape), where.ndim)), where=where)]
    left, right = adjoint.ir.reducers.operands(stage.reducer.dtypes)
    for k in np.ndindex(box):
        operands = zip(left + right, state + [p[(..., *k)] for p in points], strict=True)
        joined = evaluate(stage.reducer.results, dict(operands))
        state = [np.where(where[(..., *k)], *pair) for pair in zip(joined, state, strict=True)]
    return state


def _check_bounds(stage, nodes, values, known):
    live = dict.fromkeys(stage.values, values[stage.where]) | {stage.where: np.True_}
    for expr in reversed(nodes):
        here = live[expr]
        if expr.op == "load":
            for index, size in zip(expr.args, known[expr.value].shape, strict=True):
                outside = (values[index] < 0) | (values[index] >= size)
                assert not np.any(here & outside), f"{expr} is out of bounds"
        for n, arg in enumerate(expr.args):
            if expr.op == "select" and n:
                here = live[expr] & (values[expr.args[0]] == (n == 1))
            live[arg] = live.get(arg, np.False_) | here
            if expr.op in ("and", "or"):
                here = here & (values[arg] == (expr.op == "and"))


def gradients(build, *arrays, head=None, run=compiled):
    """The gradient of build(*placeholders) by each float array, for a head of ones by default."""
    arrays = [np.asarray(array) for array in arrays]
    inputs = [like(array, f"x{n}") for n, array in enumerate(arrays)]
    output = build(*inputs)
    seed = placeholder(output.shape, "head", output.dtype)
    floats = [tensor for tensor in inputs if "float" in str(tensor.dtype)]
    head = np.ones(shape_of(output)) if head is None else np.asarray(head)
    return run([*inputs, seed], list(adjoint.differentiate(output, floats, seed)), [*arrays, head])


def assert_matches_torch(build, reference, *arrays, order=1, run=compiled, tolerance=1e-9):
    """Compares the output and each order of gradient, under random heads, with PyTorch's."""
    import torch

    inputs = [like(array, f"x{n}") for n, array in enumerate(arrays)]
    leaves = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    floats = [n for n, array in enumerate(arrays) if array.dtype.kind == "f"]
    ours, theirs = build(*inputs), reference(*leaves)
    ours = [ours] if isinstance(ours, te.Tensor) else list(ours)
    theirs = [theirs] if isinstance(theirs, torch.Tensor) else list(theirs)
    actual, expected, arrays = list(ours), list(theirs), list(arrays)
    for _ in range(order):
        values = [normal(*shape_of(t), seed=len(arrays) + n) for n, t in enumerate(ours)]
        heads = [like(value, "head") for value in values]
        ours = adjoint.differentiate(ours, [inputs[n] for n in floats], heads).result
        loss = sum((t * torch.tensor(v)).sum() for t, v in zip(theirs, values, strict=True))
        loss = loss + 0 * sum(leaves[n].sum() for n in floats)
        theirs = torch.autograd.grad(loss, [leaves[n] for n in floats], create_graph=True)
        inputs, arrays = inputs + heads, arrays + values
        actual, expected = actual + ours, expected + list(theirs)
    for n, (got, want) in enumerate(zip(run(inputs, actual, arrays), expected, strict=True)):
        want = want.detach().numpy()
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, tolerance, tolerance, False, err_msg=f"result {n}")


def iterations(outputs, given=()):
    """The loop iterations of every operation behind `outputs` but not behind `given`."""
    return sum(_iterations(op) for op in new_operations(outputs, given))


def new_operations(outputs, given=()):
    old = set(producers_first(given))
    return [op for op in producers_first(outputs) if op not in old and isinstance(op, te.ComputeOp)]


def _iterations(op):
    stage = Importer().stages(op)[0]
    return math.prod(axis.extent.value for axis in stage.axes + stage.reduce_axes)
