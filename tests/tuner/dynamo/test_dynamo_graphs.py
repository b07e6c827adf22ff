"""Whole functions and modules under torch.compile(backend="te_adjoint"), against eager."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.nn import functional
from tuning_helpers import run_python

import tuner.dynamo


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def compiled(function, **options):
    return torch.compile(function, backend="te_adjoint", **options)


def assert_like_eager(function, *inputs, ours=None, order=1, **close):
    def run(f):
        torch.manual_seed(1)
        results, leaves = [f(*inputs)], [x for x in inputs if x.requires_grad]
        last = results
        for n in range(order):
            loss = sum((y * torch.randn(y.shape).to(y)).sum() for y in last)
            last = torch.autograd.grad(
                loss, leaves, create_graph=n + 1 < order, materialize_grads=True
            )
            results = [*results, *last]
        return results

    torch.testing.assert_close(run(ours or compiled(function)), run(function), **close)


def assert_all_ours(function, *inputs, **options):
    report = tuner.dynamo.explain(function, *inputs)
    assert report.regions and not report.left, str(report)
    assert_like_eager(function, *inputs, **options)


def l1(a, b):
    return (a[:, None] - b).abs().sum(2)


def test_the_entry_point_needs_no_import():
    code = """
import torch
f = torch.compile(lambda a: a.sin().sum(), backend="te_adjoint")
with torch.profiler.profile() as profile:
    assert f(torch.zeros(3)) == 0
print(any("te_adjoint::" in event.name for event in profile.events()))
"""
    assert run_python(code, prelude="") == "True\n"


def test_gradients_to_second_order():
    assert_all_ours(
        lambda a, b: l1(a, b).tanh().amax(1) * a.var(1), randn(5, 4), randn(3, 4), order=2
    )


def test_the_rest_stays_with_pytorch_and_the_report_says_why():
    def function(a):
        noisy = functional.dropout(a.sin(), 0.5)
        return torch.linalg.inv(noisy @ noisy.T + torch.eye(3)).exp()

    assert_like_eager(function, randn(3, 4))
    report = tuner.dynamo.explain(function, randn(3, 4))
    assert len(report.regions) == 3
    assert "noisy, as it draws random numbers" in str(report)
    assert "no rule for aten.linalg_inv_ex" in str(report)
    assert "sin[i0, i1] = sin(a[i0, i1])" in report.equations()


def test_a_custom_function_keeps_its_own_gradient():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, head):
            return -head

    assert_like_eager(lambda x: Reversed.apply(x.sin()).exp(), randn(4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    def function(x, w):
        y = x.sin()
        with torch.enable_grad():
            return (y @ w).add_(1)[1:] * 2

    w = randn(3, 3)
    with mode():
        x = torch.randn(3, 3).double()
        ours, theirs = compiled(function)(x, w), function(x, w)
    torch.testing.assert_close(ours, theirs)
    assert ours.requires_grad == theirs.requires_grad


def test_checkpoints_hooks_transforms_and_our_own_operators_inside():
    cube = tuner.pytorch.op(lambda x: x * x * x)

    def function(x):
        y = torch.utils.checkpoint.checkpoint(torch.sin, x * 2, use_reentrant=False).exp()
        y.register_hook(lambda head: head * 3)
        return cube(y.cos()) + torch.func.vmap(torch.func.grad(lambda r: r.tanh().sum()))(x)

    assert_like_eager(function, randn(3, 2))


def test_no_grad_and_detach_inside():
    def function(x):
        with torch.no_grad():
            scale = x.abs().max()
        return x / scale + (x * x).detach() * x

    assert_like_eager(function, randn(5))


def test_a_tensor_that_is_only_read_detached_gets_no_gradient():
    x, target = randn(3), randn(3)
    compiled(lambda x, target: (x - target.detach()).square().sum())(x, target).backward()
    assert x.grad is not None and target.grad is None


def in_place(x):
    y = x * 2
    row = y[0]
    y += 1
    y.relu_()
    return y + row


def into_a_view(x):
    y = x * x
    before = y + 1
    y[0] = 5
    y[:, 1] *= 2
    return y * before


def written_after_it_is_read(x):
    buffer = x.clone()
    buffer[0] = 1
    doubled = buffer + buffer
    y = doubled.sin()
    buffer[1] = 2
    return y * buffer


@pytest.mark.parametrize("function", [in_place, into_a_view, written_after_it_is_read])
def test_writes_in_place(function):
    assert_like_eager(function, randn(3, 3))


def test_inputs_change_and_results_alias_as_in_eager():
    def function(a, b):
        before = b * 2
        a.add_(1)
        y = before + b
        return y, y[1:], y.unbind()[2], a.T.contiguous().T, b[0], y.contiguous()

    def run(f):
        a = torch.arange(9.0).view(3, 3)
        results = f(a, a[:])
        results[0].mul_(3)
        results[4].neg_()
        return a, results, [y.stride() for y in results], results[0] is results[5]

    torch.testing.assert_close(run(compiled(function)), run(function))


def test_a_view_after_an_operator_of_pytorchs_finds_eagers_strides():
    def function(x):
        y = x.permute(2, 0, 1).sin()
        return (y * torch.rand(())).permute(1, 2, 0).view(-1)

    assert_like_eager(function, randn(2, 3, 4))


def test_negative_and_bad_indices():
    def function(x, ids):
        return x[ids].sum(0) + x.index_put((ids,), x[:3] * 2, accumulate=True)

    x = randn(4, 2)
    assert_all_ours(function, x, torch.tensor([-1, 3, -4]))
    for bad in function, lambda x, ids: x.index_add(0, ids, x[:3]):
        with pytest.raises(IndexError):
            compiled(bad)(x, torch.tensor([0, 4, 1]))


@pytest.mark.parametrize("taps", [range(6), [0, 1, 4, 5, 8, 9], [0, 1, 2, 7], [3, 3, 3, 3]])
def test_a_stack_over_a_python_loop_becomes_an_axis(taps):
    def function(a, b):
        windows = [b[:, n : n + 4] for n in taps]
        sums = torch.cat([(a * each).relu().sum(0, keepdim=True) for each in windows])
        return (
            sums
            + torch.stack([(a * each).amax(0) for each in windows])
            + torch.cat(windows, 1).sum()
        )

    a, b = randn(3, 4), randn(3, 13)
    assert_like_eager(function, a, b)
    copies = tuner.dynamo.explain(function, a, b).equations().count("<= 0.0")
    assert copies == (4 if taps == [0, 1, 2, 7] else 1)


NORMS = {
    "layer": lambda x: functional.layer_norm(x, x.shape[1:]),
    "group": lambda x: functional.group_norm(x, 2),
    "batch": lambda x: functional.batch_norm(x, None, None, training=True),
    "instance": functional.instance_norm,
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_stay_accurate_at_a_large_mean(name):
    x = (torch.randn(4, 4, 200) + 1e4).requires_grad_()
    head, exact = torch.randn_like(x), x.detach().double().requires_grad_()
    ours, theirs = compiled(NORMS[name], fullgraph=True)(x), NORMS[name](exact)
    # float32 holds the mean to within 5e-4, and its sum to a few times that.
    torch.testing.assert_close(ours, theirs.float(), atol=3e-3, rtol=0)
    gradients = (
        torch.autograd.grad(ours, x, head),
        torch.autograd.grad(theirs, exact, head.double()),
    )
    torch.testing.assert_close(gradients[0][0], gradients[1][0].float(), atol=3e-3, rtol=0)


def test_dynamic_shapes_compile_once():
    def function(x, w):
        batch, length, _ = x.shape
        mask = torch.ones(length, length, dtype=torch.bool).tril()
        h = (x.reshape(batch * length, -1) @ w).view(batch, length, -1)
        return (h @ h.mT / length).masked_fill(~mask, -torch.inf).softmax(-1)[:, 1:].flatten(1)

    counter = CompileCounterWithBackend("te_adjoint")
    ours = torch.compile(function, backend=counter, dynamic=True, fullgraph=True)
    for batch, length in (2, 5), (3, 9), (7, 4):
        assert_like_eager(function, randn(batch, length, 6), randn(6, 8), ours=ours)
    assert counter.frame_count == 1
    assert str(counter.graphs[0].graph).count("call_function") <= 6


def test_a_number_that_changes():
    ours = compiled(lambda x, scale, n: x.sin() * scale + n, fullgraph=True)
    for scale, n in (0.5, 2), (0.25, 3), (2.0, 5):
        x = randn(3)
        torch.testing.assert_close(ours(x, scale, n), x.sin() * scale + n)


def test_autocast_outside_and_inside():
    def function(x, w):
        h = functional.linear(x, w).relu()
        with torch.autocast("cpu", enabled=False):
            exact = x @ w.T
        return torch.stack([h * 2, exact]), h

    x, w = randn(8, 16, dtype=torch.float32), randn(4, 16, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = compiled(function, fullgraph=True)(x, w), function(x, w)
    assert ours[1].dtype == torch.bfloat16
    torch.testing.assert_close(ours[1], theirs[1])
    torch.testing.assert_close(ours[0][1], theirs[0][1])
    gradients = (torch.autograd.grad(y[0].sum(), w) for y in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1.6e-2, atol=5e-2)  # sums of rounded terms


def test_pytorchs_scans():
    def step(h, row):
        h = (h @ w + row).tanh()
        return h, h * 2

    def looped(h, xs, w):
        return torch.stack([(h := (h @ w + row).tanh()) * 2 for row in xs])

    def affine(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    h, xs, w = randn(2, 3), randn(5, 2, 3), randn(3, 3)
    assert not tuner.dynamo.explain(lambda h, xs: scan(step, h, xs), h, xs).left
    assert_like_eager(looped, h, xs, w, ours=compiled(lambda h, xs, w: scan(step, h, xs)[1]))

    def recurrence(a, b):
        return associative_scan(affine, (a, b), 0, combine_mode="generic")[1]

    def plain(a, b, h=0):
        return torch.stack([h := h * x + y for x, y in zip(a, b, strict=True)])

    a, b = randn(6, 3), randn(6, 3)
    assert_like_eager(plain, a, b, ours=compiled(recurrence))
    # This is what combine_mode="pointwise" calls, though PyTorch offers that only on a GPU.
    flat = functools.partial(associative_scan_op, lambda a, b, c, d: [*affine((a, b), (c, d))])
    assert not tuner.dynamo.explain(lambda a, b: flat([a, b], ()), a, b).left
    assert_like_eager(plain, a, b, ours=compiled(lambda a, b: flat([a, b], ())[1]))


def test_a_network_trains_with_eagers_losses_and_running_statistics():
    def block():
        return nn.Sequential(
            nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
        )

    plain = nn.Sequential(
        block(), block(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(27, 4)
    ).double()
    model, x, labels = copy.deepcopy(plain), torch.randn(5, 3, 6, 6).double(), torch.arange(5) % 4
    report = tuner.dynamo.explain(copy.deepcopy(plain), x)
    assert not report.left and len(report.regions) == 3

    def losses(module, run):
        optimizer = torch.optim.SGD(module.parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(run(x), labels)).backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(model, compiled(model))) == pytest.approx(list(losses(plain, plain)))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_options_tune_into_a_log_that_later_runs_use(tmp_path, recwarn):
    log, inputs = tmp_path / "l1.jsonl", (randn(16, 8), randn(12, 8))
    assert_like_eager(l1, *inputs, ours=compiled(l1, options={"log": str(log), "trials": 3}))
    assert sum(summary.trials for summary in tuner.summarize(log)) == 3
    torch.compiler.reset()
    assert_like_eager(l1, *inputs, ours=compiled(l1, options={"log": str(log)}))
    assert not [w for w in recwarn if w.category is tuner.LogWarning]
    with pytest.raises(RuntimeError, match="no option 'trails'"):
        compiled(l1, options={"trails": 3})(*inputs)
