import copy
import functools
import pickle
import random

import pytest
import torch
from tvm import te, tirx, topi

import adjoint
import tuner
from benchmarks.workloads import cross_entropy
from tuner.cli.examples import l1_distance, layer_norm
from tuner.pytorch.strides import Layout


@tuner.pytorch.op
def dense_tanh(x, w):
    return topi.tanh(topi.matmul(x, w))


@tuner.pytorch.op
def scaled(x, *, by=1.0):
    return x * tirx.const(by, x.dtype)


@tuner.pytorch.op
def row_statistics(x):
    return topi.sum(x * x, 1), topi.argmax(x, 1), topi.max(x, 1)


@tuner.pytorch.op
def lookup(table, ids):
    return topi.take(table, ids, axis=0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_like(operator, reference, *inputs):
    """The output and every gradient, against `reference` in float64."""
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    output, expected = operator(*inputs), reference(*exact)
    head = torch.randn_like(output)
    got = output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], head)
    gradients = torch.autograd.grad(expected, [x for x in exact if x.requires_grad], head.double())
    for ours, theirs in zip(got, (expected, *gradients), strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=1e-4, atol=1e-4)


def saved_shapes(operator, *inputs):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda t: t):
        operator(*inputs)
    return [tuple(shape) for shape in shapes]


def test_each_shape_and_dtype_compiles_once():
    distance = tuner.pytorch.op(l1_distance)
    for rows, dtype in [(5, torch.float32), (9, torch.float32), (5, torch.float64)] * 2:
        a, b = leaves((rows, 7), (6, 7), dtype=dtype)
        assert_like(distance, lambda a, b: torch.cdist(a, b, p=1), a, b)
    assert len(distance.kernels) == 3 * 2


def test_gradcheck_and_gradgradcheck():
    inputs = leaves((3, 40), (40, 2), dtype=torch.float64)
    with torch.no_grad():
        inputs[1] *= 0.1
    assert saved_shapes(dense_tanh, *inputs) == [(3, 40), (40, 2), (3, 2)]
    assert torch.autograd.gradcheck(dense_tanh, inputs)
    assert torch.autograd.gradgradcheck(dense_tanh, inputs)


def test_third_order():
    (x,) = leaves((5,), dtype=torch.float64)
    y = tuner.pytorch.op(topi.sin)(x)
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(y, -x.cos())


def test_opcheck():
    for operator, inputs in [(dense_tanh, [(3, 40), (40, 2)]), (row_statistics, [(3, 5)])]:
        outcome = torch.library.opcheck(*operator.library_call(*leaves(*inputs)))
        assert set(outcome.values()) == {"SUCCESS"}


def test_several_outputs_with_any_of_them_unused():
    (x,) = leaves((4, 6))
    assert row_statistics(x)[1].tolist() == x.argmax(1).tolist()
    assert not row_statistics(x)[1].requires_grad
    assert_like(lambda x: row_statistics(x)[0], lambda x: x.square().sum(1), x)
    assert_like(lambda x: row_statistics(x)[2], lambda x: x.amax(1), x)
    assert_like(
        lambda x: torch.mul(*row_statistics(x)[::2]), lambda x: x.square().sum(1) * x.amax(1), x
    )


def test_integer_inputs():
    assert_like(lookup, lambda table, ids: table[ids], *leaves((5, 3)), torch.tensor([4, 0, 4]))


def test_only_integer_outputs():
    (x,) = leaves((4, 6))
    assert tuner.pytorch.op(lambda x: topi.argmax(x, 1))(x).tolist() == x.argmax(1).tolist()


def test_constants_that_compare_equal_are_kept_apart():
    x = torch.ones(3)
    assert [scaled(x, by=by)[0].item() for by in (2.0, 3.0, 2.0)] == [2, 3, 2]
    kinds = tuner.pytorch.op(lambda x, c: x * (2.0 if isinstance(c, bool) else 3.0))
    assert [kinds(x, c)[0].item() for c in (True, 1)] == [2, 3]


def test_tensors_by_keyword():
    x, w = leaves((3, 3), (3, 3))
    assert_like(lambda x, w: dense_tanh(w=w, x=x), lambda x, w: (x @ w).tanh(), x, w)


def test_strided_expanded_and_repeated_tensors():
    x, row = leaves((3, 6), (1, 3))
    for view in (
        lambda x, row: (x[:, ::2].T, row.expand(3, 3)),
        lambda x, row: [x[:, 1:4] + row] * 2,
    ):
        assert_like(
            lambda *xs, view=view: dense_tanh(*view(*xs)).sum(),
            lambda *xs, view=view: torch.mm(*view(*xs)).tanh().sum(),
            x,
            row,
        )


def test_empty_batch_and_scalar():
    assert_like(dense_tanh, lambda x, w: (x @ w).tanh(), *leaves((0, 4), (4, 2)))
    assert_like(lambda x: scaled(x, by=3.0), lambda x: 3 * x, *leaves(()))


def test_dense_tensors_are_not_copied():
    x, w = leaves((3, 40), (40, 2))
    dense_tanh(x, w).backward(head := torch.ones(3, 2))
    x.grad = w.grad = None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dense_tanh(x, w).backward(head)
    names = {event.name for event in profile.events()}
    assert any("dense_tanh_backward" in name for name in names)
    assert not names & {"aten::copy_", "aten::clone"}


VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "chunk": lambda x: x.chunk(3, -1)[2],
    "inner slice": lambda x: x[:, 1:, 5:],
    "every other": lambda x: x[::2, :, 1::2],
    "expanded": lambda x: x[:, 2:3].expand(-1, 7, -1),
    "one element": lambda x: x[1, 2, 3].expand(2, 3, 9),
    "overlapping": lambda x: x[1].unfold(1, 5, 2),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_tensors_are_read_in_place(view):
    (x,) = leaves((4, 5, 12))
    peaks = tuner.pytorch.op(lambda x: topi.max(topi.nn.pad(x * topi.sin(x), (0, 0, 1)), 2))

    def reference(x):
        return torch.nn.functional.pad(x * x.sin(), (1, 1)).max(2).values

    assert_like(lambda x: peaks(view(x)), lambda x: reference(view(x)), x)
    y = peaks(leaf := view(x).detach().requires_grad_())
    head = torch.ones(()).expand_as(y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (gradient,) = torch.autograd.grad(peaks(leaf), leaf, head)
    assert not {event.name for event in profile.events()} & {"aten::copy_", "aten::clone"}
    torch.testing.assert_close(gradient, torch.autograd.grad(reference(leaf), leaf, head)[0])


def test_random_strides_describe_the_same_elements():
    rng, memory = random.Random(0), torch.arange(2000)
    for _ in range(300):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
        view = memory.as_strided(shape, rng.choices([0, 1, 2, 3, 4, 6, 12, 48], k=len(shape)), 5)
        if layout := Layout.of(view):
            axes = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
            at = [sum(axes[dim] * step for dim, step in index) for index in layout.indices]
            assert layout.base(view).is_contiguous() and layout.base(view).max() == view.max()
            assert torch.equal(layout.base(view)[tuple(at)].expand(shape), view)


def test_an_extern_operator_takes_a_strided_tensor():
    running = tuner.pytorch.op(lambda x: topi.cumsum(x, 1) * topi.cumsum(x * x, 0))
    assert_like(
        lambda x: running(x.T).sum(),
        lambda x: (x.T.cumsum(1) * x.T.square().cumsum(0)).sum(),
        *leaves((3, 4)),
    )


def test_tuning_serves_strided_inputs_and_an_expanded_head(tmp_path):
    a, b = leaves((8, 16), (12, 8))
    tuner.pytorch.op(l1_distance, log=tmp_path / "log").tune(a.T, b, trials=4)
    distance = tuner.pytorch.op(l1_distance, log=tmp_path / "log")
    assert_like(
        lambda a, b: distance(a.T, b).sum(), lambda a, b: torch.cdist(a.T, b, 1).sum(), a, b
    )
    assert [any(o.fallback for o in kernel.origins) for kernel in distance.kernels] == [False] * 2


def test_only_the_needed_gradients_are_computed():
    distance = tuner.pytorch.op(l1_distance)
    assert_like(distance, lambda a, b: torch.cdist(a, b, p=1), torch.randn(5, 7), *leaves((6, 7)))
    assert [output.shape for output in distance.kernels[1].signature.outputs] == [(6, 7)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_extra_is_computed(mode):
    normal = tuner.pytorch.op(layer_norm)
    x, gamma, beta = leaves((8, 64), (64,), (64,))
    with mode():
        y = normal(x, gamma, beta)
    assert not y.requires_grad
    torch.testing.assert_close(y, torch.nn.functional.layer_norm(x, [64], gamma, beta))
    assert [len(kernel.signature.outputs) for kernel in normal.kernels] == [1]


def test_saves_row_statistics_but_no_cheap_or_huge_tensor():
    normal, inputs = tuner.pytorch.op(layer_norm), leaves((8, 64), (64,), (64,))
    saved = saved_shapes(normal, *inputs)
    assert saved[:2] == [(8, 64), (64,)] and set(saved[2:]) == {(8,)}
    assert_like(
        normal, lambda x, *affine: torch.nn.functional.layer_norm(x, [64], *affine), *inputs
    )

    gauss = tuner.pytorch.op(lambda a, b: topi.sum(topi.exp(-l1_distance(a, b)), 1))
    assert saved_shapes(gauss, *leaves((1200, 32), (1300, 32))) == [(1200, 32), (1300, 32)]
    assert saved_shapes(lookup, *leaves((5, 3)), torch.tensor([4, 0])) == [(2,)]


def test_the_output_may_change_in_place_but_a_saved_input_may_not():
    x, w = leaves((3, 40), (40, 2))
    assert_like(lambda x, w: dense_tanh(x, w).relu_(), lambda x, w: (x @ w).tanh().relu(), x, w)
    y = dense_tanh(hidden := x * 1, w)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_equal_forward_passes_keep_their_own_gradients():
    plain = tuner.pytorch.op(lambda x: x * topi.identity(x))
    stopped = tuner.pytorch.op(lambda x: x * adjoint.stop_gradient(x))
    assert_like(plain, lambda x: x * x, *leaves((4,)))
    assert_like(stopped, lambda x: x * x.detach(), *leaves((4,)))


@pytest.mark.parametrize(
    ("policy", "dtype"), [("float32", torch.float32), ("lower", torch.bfloat16)]
)
def test_autocast(policy, dtype):
    product = tuner.pytorch.op(lambda x, g: x * g, autocast=policy)
    linear, (x, g) = torch.nn.Linear(4, 4), leaves((2, 4), (4,))
    with torch.autocast("cpu", torch.bfloat16):
        hidden = linear(x)
        y = product(hidden, g)
    assert y.dtype == dtype
    torch.testing.assert_close(y, hidden.to(dtype) * g.to(dtype))
    y.sum().backward()
    torch.testing.assert_close(g.grad, hidden.to(dtype).sum(0).float())
    assert linear.weight.grad.dtype == torch.float32


def test_meta_tensors_compile_nothing():
    distance = tuner.pytorch.op(l1_distance)
    assert distance(torch.empty(5, 7, device="meta"), torch.empty(6, 7, device="meta")).shape == (
        5,
        6,
    )
    assert distance.kernels == []


def test_copies_and_pickles_refer_to_the_same_operator():
    assert copy.deepcopy(dense_tanh) is dense_tanh
    assert pickle.loads(pickle.dumps(dense_tanh)) is dense_tanh


def test_any_name_will_do():
    def formula(x):
        return x + 1.0

    formula.__name__ = "é(); ::"
    assert tuner.pytorch.op(formula)(torch.zeros(1)).item() == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: scaled(1.0), TypeError, "at least one torch tensor"),
        (lambda: scaled(torch.ones(2), by=object()), TypeError, "got a object"),
        (
            lambda: scaled(torch.ones(2, dtype=torch.cfloat)),
            TypeError,
            "'x' must be dense and real",
        ),
        (lambda: dense_tanh(torch.ones(2, 2), torch.ones(2, 2, device="meta")), ValueError, "'w'"),
        (lambda: tuner.pytorch.op(lambda x: 1)(torch.ones(2)), TypeError, "returns a te.Tensor"),
        (lambda: tuner.pytorch.op(topi.exp, autocast="half"), ValueError, "autocast must be"),
        (lambda: tuner.pytorch.op("log.jsonl"), TypeError, "decorates a function"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_index_out_of_range_is_an_error_for_computed_and_sliced_tensors_too():
    with pytest.raises(IndexError, match="reads 'table'"):
        lookup(*leaves((3, 2)), torch.tensor([1, 2**40]))
    with pytest.raises(IndexError, match="dimension 1, whose size is 9"):
        tuner.pytorch.op(cross_entropy)(*leaves((3, 9)), torch.tensor([4, -100, 0]))
    columns = tuner.pytorch.op(lambda x, ids: topi.take(x, ids, axis=1))
    with pytest.raises(IndexError, match="reads 'x'"):
        columns(torch.ones(2, 7)[:, :3], torch.tensor([2, 3]))


def test_or_zero_ignores_a_label_and_the_gaps_of_a_slice():
    def picked(x, ids):
        return te.compute(ids.shape, lambda n: adjoint.or_zero(x[n, ids[n]]))

    losses = tuner.pytorch.op(lambda x, ids: -picked(topi.nn.log_softmax(x), ids))
    ignoring = functools.partial(torch.nn.functional.cross_entropy, reduction="none")
    assert_like(losses, ignoring, *leaves((3, 9)), torch.tensor([4, -100, 0]))

    sliced = tuner.pytorch.op(picked)(torch.ones(3, 7)[:, :3], torch.tensor([2, 3, -1]))
    assert sliced.tolist() == [1, 0, 0]


def test_an_operator_without_a_gradient_is_refused_only_when_one_is_needed():
    @tuner.pytorch.op
    def opaque(x):
        return te.compute(x.shape, lambda i: tirx.call_pure_extern("float32", "cbrtf", x[i]))

    assert opaque(torch.tensor([8.0])).item() == 2
    with pytest.raises(adjoint.NotDifferentiableError, match="cbrtf"):
        opaque(*leaves((1,)))


def test_tuning_covers_both_kernels_and_its_log_serves_another_operator(tmp_path):
    log, inputs = tmp_path / "l1.jsonl", leaves((16, 8), (12, 8))
    tuned = tuner.pytorch.op(l1_distance, log=log)
    tuned.tune(*inputs, trials=6)
    assert [kernel.tuning.trials for kernel in tuned.kernels] == [2, 4]
    for operator in tuned, tuner.pytorch.op(log=log)(l1_distance):
        assert_like(operator, lambda a, b: torch.cdist(a, b, p=1), *inputs)
        assert len(operator.kernels) == 2
        assert not any(o.fallback for kernel in operator.kernels for o in kernel.origins)


def test_shapes_that_do_not_fit_the_formula_are_refused():
    with pytest.raises(ValueError, match="reads 'b'"):
        tuner.pytorch.op(l1_distance)(torch.ones(5, 7), torch.ones(6, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_that_are_equal_are_computed_once(dtype):
    operator = tuner.pytorch.op(lambda a, b, c: topi.tanh(a + b) + c)
    inputs = [torch.randn(5, 7, dtype=dtype, requires_grad=True) for _ in range(3)]
    head = torch.randn(5, 7, dtype=dtype)

    gradients = torch.autograd.grad(operator(*inputs), inputs, head)

    a, b, c = exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad((a + b).tanh() + c, exact, head.double())
    for gradient, answer in zip(gradients, expected, strict=True):
        torch.testing.assert_close(
            gradient.double(), answer, rtol=0, atol=8 * torch.finfo(dtype).eps
        )
    assert len(operator.kernels[1].signature.outputs) == 1


def test_a_mode_and_the_profiler_see_the_call():
    operator, x, seen = tuner.pytorch.op(lambda a: topi.tanh(a)), torch.randn(3), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    operator(x)
    with Watching():
        operator(x)
    with torch.profiler.profile() as profile:
        operator(x)
    assert any("te_adjoint" in name for name in seen)
    assert any("te_adjoint" in event.name for event in profile.events())
