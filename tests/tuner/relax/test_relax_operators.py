import numpy as np
import pytest
import torch
import tvm
from scan_programs import CASES
from tvm import relax, te, tirx, topi

import tuner
from tuner.cli.examples import l1_distance, layer_norm


def with_gradient(body, types, require_grads=None):
    """A module whose main gives the scalar `body(builder, *parameters)`, with main_adjoint."""
    builder = relax.BlockBuilder()
    parameters = [relax.Var(f"p{n}", relax.TensorType(*kind)) for n, kind in enumerate(types)]
    with builder.function("main", parameters):
        with builder.dataflow():
            loss = builder.emit_output(body(builder, *parameters))
        builder.emit_func_output(loss)
    module = builder.get()
    wanted = require_grads and [module["main"].params[n] for n in require_grads]
    return relax.transform.Gradient("main", wanted)(module)


def types_of(arrays):
    return [(array.shape, array.dtype.name) for array in arrays]


def machine_for(module):
    return relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())


def step(machine, arrays):
    loss, gradients = machine["main_adjoint"](*map(tvm.runtime.tensor, arrays))
    return [loss.numpy(), *(gradient.numpy() for gradient in gradients)]


def expected_step(function, arrays, wanted):
    tensors = [torch.tensor(a.astype("float64") if a.dtype.kind == "f" else a) for a in arrays]
    leaves = [tensors[n].requires_grad_() for n in wanted]
    loss = function(*tensors)
    return [loss.detach().numpy(), *(g.numpy() for g in torch.autograd.grad(loss, leaves))]


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def external_calls(function):
    calls = (binding.value for block in function.body.blocks for binding in block.bindings)
    return [c for c in calls if getattr(getattr(c, "op", 0), "name", 0) == "relax.call_dps_packed"]


def prototype_loss(builder, x, y, w, centres, readout):
    distances = tuner.relax.emit(builder, l1_distance, relax.op.matmul(x, w), centres)
    error = relax.op.matmul(distances, readout) - y
    return relax.op.mean(error * error)


def plain_prototype_loss(x, y, w, centres, readout):
    return (torch.cdist(x @ w, centres, p=1) @ readout - y).square().mean()


def test_a_model_trains_on_tuned_kernels_as_in_pytorch(tmp_path):
    x, y, *weights = normal((16, 5), (16, 1), (5, 4), (6, 4), (6, 1))
    module = with_gradient(prototype_loss, types_of([x, y, *weights]), [2, 3, 4])
    linked = tuner.relax.tune(module, trials=4, log=tmp_path / "model.jsonl")
    assert len(external_calls(linked["main_adjoint"])) == 2
    assert len([r for r in tuner.read_log(tmp_path / "model.jsonl") if hasattr(r, "configs")]) == 2

    machine, losses = machine_for(linked), []
    for _ in range(30):
        loss, *gradients = results = step(machine, [x, y, *weights])
        assert_same(results, expected_step(plain_prototype_loss, [x, y, *weights], [2, 3, 4]))
        weights = [w - 0.001 * g for w, g in zip(weights, gradients, strict=True)]
        losses.append(loss)
    assert losses[-1] < losses[0] / 4


def unlinked(module):
    del module["main"]  # TVM cannot build a call that still names its gradient
    return module


@pytest.mark.parametrize("finish", [tuner.relax.link, unlinked])
def test_saved_tensors_several_outputs_integers_and_constants(finish):
    def formula(x, ids, gamma, beta, *, scale):
        rows = layer_norm(topi.take(x, ids, axis=0), gamma, beta)
        return topi.argmax(rows, 1), rows * scale, topi.max(rows, 1), gamma

    def body(builder, x, ids, gamma, beta):
        _, rows, top, same = tuner.relax.emit(builder, formula, x, ids, gamma, beta, scale=0.5)
        return relax.op.sum(rows * rows * same) + relax.op.sum(top)

    def plain(x, ids, gamma, beta):
        rows = torch.nn.functional.layer_norm(x[ids], [40], gamma, beta)
        return (0.25 * rows * rows * gamma).sum() + rows.amax(1).sum()

    x, gamma, beta = normal((5, 40), (40,), (40,))
    arrays = [x, np.array([4, 0, 4]), gamma, beta]
    module = finish(with_gradient(body, types_of(arrays), [0, 2, 3]))
    assert relax.analysis.check_well_formed(module)
    assert_same(step(machine_for(module), arrays), expected_step(plain, arrays, [0, 2, 3]))


def test_only_the_results_that_are_used_are_computed():
    def body(builder, x, gamma, beta):
        return relax.op.sum(tuner.relax.emit(builder, layer_norm, x, gamma, beta))

    arrays = normal((5, 40), (40,), (40,))
    linked = tuner.relax.link(with_gradient(body, types_of(arrays), [1]))
    (inference,), (training, backward) = (
        external_calls(linked[f]) for f in ("main", "main_adjoint")
    )
    assert len(training.ty.fields) > 1
    assert [list(map(int, call.ty.shape)) for call in (inference, backward)] == [[5, 40], [40]]


def test_one_kernel_serves_every_batch_size():
    def body(builder, a, b):
        return relax.op.sum(tuner.relax.emit(builder, l1_distance, a, b))

    types = [((tirx.Var("batch", "int64"), 4), "float32"), ((6, 4), "float32")]
    machine = machine_for(tuner.relax.link(with_gradient(body, types), sizes={"batch": 8}))
    for batch in 3, 17:
        arrays = normal((batch, 4), (6, 4))
        expected = expected_step(lambda a, b: torch.cdist(a, b, p=1).sum(), arrays, [0, 1])
        assert_same(step(machine, arrays), expected)


def test_linked_kernels_keep_ieee_rules():
    def cancelled(a, b):
        return te.compute(a.shape, lambda i: (a[i] + b[i]) - b[i])

    def body(builder, a, b):
        return relax.op.sum(tuner.relax.emit(builder, cancelled, a, b))

    arrays = [np.ones(1, "float32"), np.full(1, np.inf, "float32")]
    machine = machine_for(tuner.relax.link(with_gradient(body, types_of(arrays))))
    assert np.isnan(step(machine, arrays)[0])


def test_a_module_survives_saving_before_and_after_it_is_built(tmp_path):
    arrays = normal((200, 5), (200, 1), (5, 64), (100, 64), (100, 1))
    module = with_gradient(prototype_loss, types_of(arrays), [3])
    module = tvm.ir.load_json(tvm.ir.save_json(module))
    tvm.compile(tuner.relax.link(module), "llvm").export_library(path := f"{tmp_path}/model.so")
    machine = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())
    loss, gradient = step(machine, arrays)
    expected_loss, expected = expected_step(plain_prototype_loss, arrays, [3])
    assert_same([loss / expected_loss, gradient / expected.std()], [1, expected / expected.std()])


def test_a_tensor_of_unknown_shape_is_refused():
    def body(builder, x):
        return tuner.relax.emit(builder, topi.sum, x)

    with pytest.raises(TypeError, match="known shape"):
        with_gradient(body, [(None, "float32")])


def test_a_scan_is_differentiated_and_linked():
    case = CASES["cell"]
    arrays = case.arrays("float32")
    module = with_gradient(
        lambda builder, *xs: relax.op.sum(tuner.relax.emit(builder, case.formula, *xs)),
        types_of(arrays),
    )
    got = step(machine_for(tuner.relax.link(module)), arrays)
    assert_same(got, expected_step(lambda *xs: case.twin(*xs).sum(), arrays, [0, 1, 2]))
    with pytest.raises(RuntimeError, match="has a scan"):
        step(machine_for(unlinked(module)), arrays)
