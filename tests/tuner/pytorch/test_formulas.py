"""What Python means inside a formula, and the state that a formula reads."""

import copy
import functools
import gc
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from tvm import relax, te, topi

import tuner
from tuner.cli.loading import load_operator
from tuner.pytorch import op

SCALE, CONFIG = 2.0, {"shift": 0.0}
X = torch.arange(1.0, 13.0).view(3, 4)


def by_element(body):
    return lambda x: te.compute(x.shape, lambda i, j: body(x, i, j))


def through_relax(formula):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((3, 4), "float32"))
    with builder.function("main", [x]):
        tuner.relax.emit(builder, formula, x)


@pytest.mark.parametrize("call", [lambda formula: op(formula)(X), through_relax])
@pytest.mark.parametrize(
    "body",
    [
        lambda x, i, j: x[i, j] if i == j else 0.0,
        lambda x, i, j: x[i, j] if i != j + 1 else 0.0,
        lambda x, i, j: 0.0 if x[i, j] == -100 else x[i, j],
        lambda x, i, j: x[i, j] if j in (0, 2) else 0.0,
        lambda x, i, j: te.if_then_else(i > 0 and j > 0, x[i, j], 0.0),
        lambda x, i, j: te.if_then_else(i == 0 or j == 0, x[i, j], 0.0),
        lambda x, i, j: max(x[i, j], 0.0),
        lambda x, i, j: te.sum(x[i, k] if (k := te.reduce_axis((0, 4))) == j else 0.0, k),
    ],
)
def test_pythons_own_branches_are_refused_with_the_remedy(call, body):
    with pytest.raises(TypeError, match=r"te\.if_then_else"):
        call(by_element(body))


def test_a_lambda_with_too_few_arguments_is_refused(tmp_path):
    with pytest.raises(TypeError, match="has 2 dimensions, but its function takes 1"):
        op(lambda x: te.compute(x.shape, lambda i: x[i, 0]))(X)
    file = tmp_path / "mine.py"
    file.write_text("from tvm.te import compute\nf = lambda x: compute(x.shape, lambda i: x[i, 0])")
    with pytest.raises(ValueError, match=r"mine\.py:2: TypeError: .* takes 1"):
        load_operator(f"{file}:f", ["n,4"], "float32")


def test_tvm_is_as_it_was_outside_a_formula():
    op(topi.nn.softmax)(X)
    x, i = te.placeholder((3, 4)), te.var("i")
    assert not isinstance(x.shape[0], int) and not i + 1 == i + 1  # noqa: SIM201
    assert te.compute(x.shape, lambda i: x[i, 0]).ndim == 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x, i, j: x[i, j] * x.shape[1] ** -0.5 / math.sqrt(x.shape[1]), X / 4),
        (lambda x, i, j: sum(x[i, k] for k in range(x.shape[1])), X.sum(1, True).expand(3, 4)),
        (lambda x, i, j: x[i, j] * (1 / (x + x).shape[0]), X / 3),
        (lambda x, i, j: x[i, j] / (x.shape[0] * x.shape[1]).astype(x.dtype), X / 12),
        (lambda x, i, j: x[i, j] * (x.shape == (3, 4)) * len(x.shape[:1] + [1]), 2 * X),  # noqa: RUF005
        (lambda x, i, j: (-x[i, j]) ** 2 + x[i, j] ** 0.5 + 2 ** x[i, j], X**2 + X**0.5 + 2**X),
        (lambda x, i, j: (x**3)[i, j] + j**2, X**3 + torch.arange(4) ** 2),
        (lambda x, i, j: np.float32(2) * x[i, j] * np.float32(2) + np.int64(1), 4 * X + 1),
    ],
)
def test_sizes_are_integers_and_powers_work(body, expected):
    torch.testing.assert_close(op(by_element(body))(X), expected)


def test_numpy_scalars_are_constants():
    scaled = op(lambda x, by, plus: x * by + plus)
    assert torch.equal(scaled(X, np.float32(0.5), np.int64(3)), X / 2 + 3)


def shifted(x):
    return x + CONFIG["shift"]


@pytest.mark.parametrize("compiled", [False, True])
def test_globals_closures_and_helpers_are_read_at_each_call(compiled, monkeypatch):
    power = 1
    operator = op(lambda x: shifted(x * SCALE) ** power)
    if compiled:
        operator = torch.compile(lambda x, f=operator: f(x), fullgraph=True, backend="aot_eager")
    assert torch.equal(operator(X), X * 2)
    for scale in 3.0, 5.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert torch.equal(operator(X), X * scale)
    monkeypatch.setitem(CONFIG, "shift", 1.0)
    assert torch.equal(operator(X), X * 5 + 1)
    power = 2
    assert torch.equal(operator(X), (X * 5 + 1) ** 2)


def test_a_helper_may_be_replaced_by_another_closure_of_the_same_code():
    def scaling(factor):
        return lambda x: x * factor

    helper = scaling(2.0)
    operator = op(lambda x: helper(x))
    assert torch.equal(operator(X), X * 2)
    helper = scaling(3.0)
    assert torch.equal(operator(X), X * 3)


class Damped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.f = op(self.formula)
        self.factor, self.traces = 0.5, 0

    def formula(self, x):
        self.traces += 1
        return x * self.factor if self.training else x + 0

    def forward(self, x):
        return self.f(x)


def test_each_module_has_its_own_current_state():
    module = Damped()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        for call in module, compiled:
            module.train()
            assert torch.equal(call(X), X / 2)
            module.eval()
            assert torch.equal(call(X), X)
    assert module.traces == 2
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        twin.train().factor = 3.0
        assert torch.equal(twin(X), X * 3) and torch.equal(module(X), X)


def test_an_operator_may_save_more_tensors_than_a_schema_has_arguments():
    def repeated(step, h, w):
        return functools.reduce(lambda h, _: step(h, w), range(70), h)

    deep = op(functools.partial(repeated, lambda h, w: topi.tanh(topi.matmul(h, w))))
    torch.manual_seed(0)
    h, w = (torch.randn(n, 24, dtype=torch.float64, requires_grad=True) for n in (2, 24))
    head = torch.randn_like(h)

    ours = torch.autograd.grad(deep(h, w / 5), [h, w], head)

    plain = repeated(lambda h, w: torch.tanh(h @ w), h, w / 5)
    torch.testing.assert_close(ours, torch.autograd.grad(plain, [h, w], head), rtol=1e-9, atol=0)


def test_ever_new_strides_compile_no_more_kernels():
    doubled = op(lambda x: x * 2)
    for n in range(33, 63):
        x = torch.randn(8, n)[:, :32]
        assert torch.equal(doubled(x), x * 2)
    assert len(doubled.kernels) == 2


def test_kernels_go_with_their_operator_and_its_last_result():
    operator, x = op(lambda x: x * x), X.clone().requires_grad_()
    y = operator(x)
    y.backward(X, retain_graph=True)
    kernels = list(map(weakref.ref, operator.kernels))
    del operator
    gc.collect()
    assert len(kernels) == 2 and all(kernel() for kernel in kernels)
    del y
    gc.collect()
    assert not any(kernel() for kernel in kernels)


def test_a_large_result_can_be_resized():
    result = op(lambda x: x + 1)(torch.zeros(2**15))
    assert result.resize_(2**17)[: 2**15].eq(1).all()


@pytest.mark.parametrize(
    "keep",
    [lambda y: y[1:], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.Tensor.share_memory_],
)
def test_a_results_memory_is_reused_only_when_nothing_can_see_it(keep):
    plus_one, x = op(lambda x: x + 1), torch.zeros(2**15 + 8)
    assert len({plus_one(x).data_ptr() for _ in range(3)}) == 1
    result = plus_one(x)
    kept, address = keep(result), result.data_ptr()
    del result
    assert plus_one(x).data_ptr() != address and len(kept)
