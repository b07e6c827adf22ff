"""Lists of tensors and functions as arguments."""

import functools

import pytest
import torch
from tvm import te, topi

import tuner


def joined(parts, *, scales):
    return topi.concatenate([part * scale for part, scale in zip(parts, scales, strict=True)])


def scores(x, modify):
    return te.compute(x.shape, lambda i, j: modify(x[i, j], i, j))


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function, **_: function
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def test_lists_of_tensors_and_numbers(wrap):
    operator = tuner.pytorch.op(joined)
    run = wrap(lambda parts, scale: operator(parts, scales=(scale, *[2.0] * (len(parts) - 1))))
    for lengths in (2, 3), (4, 2), (3, 2, 5):
        parts = [torch.randn(n, requires_grad=True) for n in lengths]
        scale = torch.randn((), requires_grad=True)
        ours, theirs = run(parts, scale), torch.cat([parts[0] * scale, *(2 * p for p in parts[1:])])
        torch.testing.assert_close(ours, theirs)
        head = torch.randn_like(theirs)
        gradients = (torch.autograd.grad(y, [*parts, scale], head) for y in (ours, theirs))
        torch.testing.assert_close(*gradients)


def test_a_function_is_seen_with_the_numbers_that_it_reads(wrap):
    def slanted(slope):
        return lambda score, i, j: score - slope * (i - j)

    operator, x = tuner.pytorch.op(scores), torch.randn(3, 3)
    run, offsets = wrap(lambda x, f: operator(x, f)), torch.arange(3)[:, None] - torch.arange(3)
    for slope in 0.5, 2.0, 0.5:
        torch.testing.assert_close(run(x, slanted(slope)), x - slope * offsets)
    torch.testing.assert_close(run(x, lambda score, i, j: te.tanh(score)), x.tanh())
    assert len(operator.kernels) == 3


def test_a_function_that_is_made_inside_the_call(wrap):
    operator, x = tuner.pytorch.op(scores), torch.randn(3, 3)
    run = wrap(
        lambda x, gain: operator(x, modify=lambda score, i, j: score * gain), fullgraph=False
    )
    for gain in 2.0, 3.0:
        torch.testing.assert_close(run(x, gain), x * gain)
    negated = wrap(lambda x: operator(x, lambda score, i, j, by=-1.0: score * by))
    torch.testing.assert_close(negated(x), -x)


SLOPE, SHIFT = 0.5, torch.tensor([1.0, 2.0, 4.0])


class Biased(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.gain = torch.nn.Parameter(torch.randn(3)), 2.0
        self.scores, bias = tuner.pytorch.op(scores), self.bias
        self.modify = lambda score, i, j: score * self.gain + bias[j] * SLOPE + SHIFT[i]

    def scaled(self, score, *_):
        return score * self.gain

    def forward(self, x):
        return self.scores(self.scores(x, self.modify), self.scaled)


def test_the_tensors_that_a_function_names_are_inputs(wrap, monkeypatch):
    module, x = Biased(), torch.randn(3, 3)
    run = wrap(module)
    for module.gain, slope in (2.0, 0.5), (3.0, 0.5), (3.0, 4.0):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        monkeypatch.setitem(globals(), "SHIFT", torch.randn(3))
        ours = run(x)
        theirs = (x * module.gain + module.bias * slope + SHIFT[:, None]) * module.gain
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, module.bias, x) for y in (ours, theirs))
        )


def test_library_functions_and_partials(wrap):
    operator, x = tuner.pytorch.op(lambda x, f: f(x)), torch.randn(3)
    run = wrap(lambda x, f: operator(x, f))
    torch.testing.assert_close(run(x, topi.sin), x.sin())
    torch.testing.assert_close(run(x, topi.cos), x.cos())
    for high in 0.25, 0.5:
        clip = functools.partial(topi.clip, a_min=0, a_max=high)
        torch.testing.assert_close(run(x, clip), x.clamp(0, high))
