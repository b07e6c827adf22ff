import pytest
import torch
from tvm import tirx, topi

import tuner


@tuner.pytorch.op
def layer(x, w, *, gain):
    hidden = topi.tanh(topi.matmul(x, w)) * tirx.const(gain, x.dtype)
    return hidden, topi.sum(hidden, 1)


def plain_layer(x, w, *, gain):
    hidden = (x @ w).tanh() * gain
    return hidden, hidden.sum(1)


def loss(function, x, w, gain):
    hidden, sums = function(x.sin().T, 0.1 * w, gain=gain)
    return hidden.square().sum() + sums.cos().sum()


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("backend", "calls"),
    [("inductor", [(3, 2.0)]), ("aot_eager", [(3, 2.0), (5, 2.0), (5, 0.5), (3, 1.5)])],
)
def test_full_graph_training_as_shapes_and_constants_change(backend, calls):
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    for batch, gain in calls:
        inputs = [torch.randn(40, n, requires_grad=True) for n in (batch, 2)]
        ours, theirs = compiled(layer, *inputs, gain), loss(plain_layer, *inputs, gain)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs) for y in (ours, theirs)))


def test_compiled_code_tells_operators_apart():
    compiled = torch.compile(lambda f, x: f(x), fullgraph=True, backend="aot_eager")
    x = torch.randn(4)
    for ours, theirs in (topi.sin, torch.sin), (topi.cos, torch.cos):
        torch.testing.assert_close(compiled(tuner.pytorch.op(ours), x), theirs(x))


def test_autocast_under_compile():
    sine = tuner.pytorch.op(topi.sin)
    compiled = torch.compile(lambda x: sine(x @ x), fullgraph=True, backend="aot_eager")
    x = torch.randn(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(x), (x @ x).float().sin())
