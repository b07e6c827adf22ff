"""torch.func's transforms and dual tensors, against the same transforms of plain PyTorch."""

import pytest
import scan_programs
import sparse_programs
import torch
from torch import func
from torch.autograd import forward_ad
from tvm import te, topi

import tuner


def formula(x, w):
    k = te.reduce_axis((0, x.shape[0]))
    return topi.tanh(te.compute(w.shape[:1], lambda j: te.sum(te.sin(x[k] * w[j, k]), k)))


def plain(x, w):
    return (x * w).sin().sum(1).tanh()


layer = tuner.pytorch.op(formula)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


torch.manual_seed(0)
X, W, V, XS, WS = randn(4), randn(3, 4), randn(4), randn(5, 4), randn(3, 5, 4)


def loss(f):
    return lambda x, w: f(x.cos(), w).square().sum()


def along(f):
    return lambda x, w: func.jvp(lambda x: f(x, w), (x,), (V * x,))[1]


TRANSFORMS = {
    "grad": lambda f: func.grad(loss(f), (0, 1))(X, W),
    "vjp": lambda f: func.vjp(f, X, W)[1](W[:, 0]),
    "jvp": lambda f: func.jvp(f, (X, W), (V, W.cos())),
    "jacrev": lambda f: func.jacrev(f, (0, 1))(X, W),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1))(X, W),
    "hessian": lambda f: func.hessian(loss(f))(X, W),
    "vmap": lambda f: func.vmap(f, (0, None))(XS, W),
    "vmap of both": lambda f: func.vmap(f, (0, 1), 1)(XS, WS),
    "vmap of vmap": lambda f: func.vmap(func.vmap(f, (0, None)), (None, 1))(XS, WS),
    "per-sample gradients": lambda f: func.vmap(func.grad(loss(f), 1), (0, None))(XS, W),
    "grad of vmap": lambda f: func.grad(lambda w: func.vmap(loss(f), (0, None))(XS, w).sum())(W),
    "grad of grad": lambda f: func.grad(lambda x: func.grad(loss(f))(x, W).sum())(X),
    "jvp of jvp": lambda f: along(along(f))(X, W),
    "jvp of jvp of jvp": lambda f: along(along(along(f)))(X, W),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f))(X, W),
    "jacfwd of jacfwd by another": lambda f: func.jacfwd(func.jacfwd(f), 1)(X, W),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f))(X, W),
    "jvp of jvp of grad": lambda f: along(along(func.grad(loss(f))))(X, W),
    "functionalize": lambda f: func.functionalize(f)(X, W),
    "vectorised jacobian": lambda f: torch.autograd.functional.jacobian(f, (X, W), vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_pytorchs(name):
    torch.testing.assert_close(TRANSFORMS[name](layer), TRANSFORMS[name](plain))


def test_dual_tensors_and_a_backward_pass_through_their_tangent():
    def run(f):
        w = W.clone().requires_grad_()
        with forward_ad.dual_level():
            value, tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(X, V), w))
        return value, tangent, torch.autograd.grad(tangent.sum() + value.sum(), w)

    torch.testing.assert_close(run(layer), run(plain))


def test_autograd_outside_vmap():
    w = W.clone().requires_grad_()
    ours, theirs = (func.vmap(f, (0, None))(XS, w).square().sum() for f in (layer, plain))
    torch.testing.assert_close(*(torch.autograd.grad(y, w) for y in (ours, theirs)))


def calls_in(run):
    with torch.profiler.profile() as profile:
        run()
    return sum(event.name.startswith("te_adjoint::") for event in profile.events())


def test_vmap_is_one_kernel_for_any_batch():
    operator = tuner.pytorch.op(formula)
    mapped = func.vmap(operator, (0, None))
    for n in 5, 7, 1, 40, 0:
        xs = randn(n, 4)
        torch.testing.assert_close(mapped(xs, W), func.vmap(plain, (0, None))(xs, W))
    assert len(operator.kernels) == 2
    assert calls_in(lambda: mapped(XS, W)) == calls_in(lambda: operator(X, W))


def test_transforms_under_torch_compile():
    run = torch.compile(TRANSFORMS["per-sample gradients"], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(layer), TRANSFORMS["per-sample gradients"](plain))


IDS = torch.tensor([[2, 0, 2, 1], [3, 3, 0, 1], [1, 2, 0, 0]])
EXTERNS = {
    "cumsum": (lambda x, _: topi.cumsum(x, 0), lambda x, _: x.cumsum(0)),
    "cumprod": (lambda x, _: topi.cumprod(x), lambda x, _: x.cumprod(0)),
    "sort": (lambda x, _: topi.sort(x), lambda x, _: x.sort().values),
    "topk": (lambda x, _: topi.topk(x, 2)[0], lambda x, _: x.topk(2).values),
    "scatter": (
        lambda x, ids: topi.scatter_elements(x, ids, x * x, reduction="add"),
        lambda x, ids: x.scatter_add(0, ids, x * x),
    ),
    "scatter_nd": (
        lambda x, ids: topi.scatter_nd(x, topi.expand_dims(ids, 0), x * x, "add"),
        lambda x, ids: x.scatter_add(0, ids, x * x),
    ),
    "gather": (lambda x, ids: topi.gather(x, 0, ids), lambda x, ids: x.gather(0, ids)),
}


@pytest.mark.parametrize("name", EXTERNS)
def test_extern_operators_are_batched_too(name):
    ours, theirs = tuner.pytorch.op(EXTERNS[name][0]), EXTERNS[name][1]

    def run(f):
        return func.vmap(func.grad(lambda x, ids: f(x, ids).sin().sum()))(W, IDS)

    torch.testing.assert_close(run(ours), run(theirs))
    assert calls_in(lambda: run(ours)) == 2 * calls_in(lambda: ours(X, IDS[0]))


def test_a_bad_index_in_one_row_is_an_error():
    with pytest.raises(IndexError):
        func.vmap(tuner.pytorch.op(EXTERNS["gather"][0]))(W, IDS + 1)


PROGRAMS = scan_programs.CASES | sparse_programs.ON_EVERY_TARGET


@pytest.mark.parametrize(
    "name", ["two_steps_back", "passing_messages", "cummax", "segment_max", "csr", "top_1"]
)
def test_vmap_of_jvp_of_scans_masks_and_ragged_loops(name):
    case = PROGRAMS[name]
    inputs = [torch.tensor(array) for array in case.arrays()]
    floats = [n for n, x in enumerate(inputs) if x.is_floating_point()]
    batches = [torch.stack([inputs[n], inputs[n].cos() * inputs[n]]) for n in floats]
    tangents = tuple(torch.randn_like(inputs[n]) for n in floats)

    def pushed(f, jvp):
        def of_floats(*values):
            given = dict(zip(floats, values, strict=True))
            return f(*(given.get(n, x) for n, x in enumerate(inputs)))

        return lambda *values: jvp(of_floats, values, tangents)

    ours = func.vmap(pushed(tuner.pytorch.op(case.formula), func.jvp))(*batches)
    rows = map(pushed(case.twin, torch.autograd.functional.jvp), *batches)
    torch.testing.assert_close(ours, tuple(map(torch.stack, zip(*rows, strict=True))))
