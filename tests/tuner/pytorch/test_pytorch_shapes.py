"""Dimensions become symbolic as they change."""

import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from tvm import te, topi

import adjoint
import tuner


def distance(a, b):
    k = te.reduce_axis((0, a.shape[2]))
    shape = a.shape[0], a.shape[1], b.shape[0]
    return topi.tanh(te.compute(shape, lambda n, i, j: te.sum(te.abs(a[n, i, k] - b[j, k]), k)) / 8)


def plain_distance(a, b):
    return ((a[:, :, None] - b).abs().sum(3) / 8).tanh()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_agree(operator, plain, *inputs):
    ours, theirs = operator(*inputs), plain(*inputs)
    torch.testing.assert_close(ours, theirs)
    head, leaves = torch.randn_like(theirs), [x for x in inputs if x.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, head) for y in (ours, theirs)))


def shapes_of(operator):
    return [kernel.signature.inputs[0].shape for kernel in operator.kernels[::2]]


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


def test_200_batch_sizes_and_lengths_compile_at_most_six_kernels():
    operator, rng = tuner.pytorch.op(distance), random.Random(0)
    sizes = [(4, 9), (4, 12), *((rng.randrange(9), rng.randrange(40)) for _ in range(198))]
    assert {0, 1} <= {batch for batch, _ in sizes} & {length for _, length in sizes}
    for batch, length in sizes:
        assert_agree(operator, plain_distance, randn(batch, length, 8), randn(5, 8))
    assert len(operator.kernels) <= 6
    assert shapes_of(operator) == [(4, 9, 8), (4, "a_1", 8), ("a_0", "a_1", 8)]


def test_a_size_that_python_needs_is_the_only_one_to_stay_fixed():
    @tuner.pytorch.op
    def weighted(x):
        return te.compute(x.shape[:1], lambda i: sum(x[i, k] * (k + 1) for k in range(x.shape[1])))

    for shape in (3, 2), (4, 3), (5, 3), (6, 3), (7, 2), (8, 2), (9, 3):
        assert_agree(
            weighted, lambda x: (x * torch.arange(1, x.shape[1] + 1)).sum(1), randn(*shape)
        )
    assert shapes_of(weighted) == [(3, 2), ("x_0", 3), ("x_0", 2)]


def test_a_comparison_of_sizes_holds_at_every_call():
    operator = tuner.pytorch.op(lambda x: topi.sin(x) if x.shape[0] > 5 else topi.cos(x))
    for n in 3, 4, 5, 6, 2, 9, 5, 0:
        assert_agree(operator, torch.sin if n > 5 else torch.cos, randn(n))
    assert len(shapes_of(operator)) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_on_a_size_keeps_its_precision(dtype):
    operator = tuner.pytorch.op(
        lambda x: x * x.shape[0] ** -0.5 + x / x.shape[0] * (0.1 * len(x.shape))
    )
    for n in 3, 7, 11:
        x = torch.randn(n, dtype=dtype)
        close = 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(operator(x), x * n**-0.5 + x / n * 0.1, rtol=close, atol=close)


def test_division_of_a_size_is_pythons():
    operator = tuner.pytorch.op(
        lambda x: te.compute((x.shape[0] // 2,), lambda i: x[i] * (x.shape[0] / 2))
    )
    for n in 4, 5, 7, 1:
        x = torch.randn(n)
        torch.testing.assert_close(operator(x), x[: n // 2] * (n / 2))


def test_a_size_of_one_still_broadcasts():
    operator = tuner.pytorch.op(lambda a, b: a * b)
    for rows in (3, 3), (4, 4), (5, 1), (1, 6), (1, 1), (7, 7), (8, 1):
        assert_agree(operator, torch.mul, randn(rows[0], 2), randn(rows[1], 2))


def test_a_broken_relation_between_shapes_is_an_error():
    operator = tuner.pytorch.op(lambda a, b: te.compute(a.shape, lambda i: a[i] + b[i]))
    for n in 3, 4, 5:
        operator(torch.ones(n), torch.ones(n))
    with pytest.raises(ValueError, match="'b'"):
        operator(torch.ones(6), torch.ones(4))
    assert operator(torch.ones(4), torch.ones(6)).tolist() == [2] * 4


def test_dimensions_named_up_front_compile_once():
    operator = tuner.pytorch.op(distance, dynamic={"a": [0, 1]})
    for batch, length in (3, 3), (2, 7), (1, 4):
        assert_agree(operator, plain_distance, randn(batch, length, 8), randn(5, 8))
    assert shapes_of(operator) == [("a_0", "a_1", 8)]

    named = tuner.pytorch.op(lambda a, b: a + b, dynamic={"a": {0: "n"}, "b": {-1: "n"}})
    with pytest.raises(ValueError, match="'n' is 3 in dimension 0 of 'a', but 4 in"):
        named(torch.ones(3), torch.ones(4))
    with pytest.raises(ValueError, match="'c', which is no argument"):
        tuner.pytorch.op(distance, dynamic={"c": [0]})
    with pytest.raises(ValueError, match="'b' has no dimension 2"):
        tuner.pytorch.op(distance, dynamic={"b": [2]})(randn(1, 2, 3), randn(2, 3))


def test_transposed_and_sliced_tensors_of_changing_sizes():
    operator = tuner.pytorch.op(distance)
    for n in range(2, 12):
        assert_agree(
            operator, plain_distance, randn(n, 3, 8).transpose(0, 1), randn(5, 9 + n)[:, :8]
        )
    assert len(operator.kernels) <= 6


def test_a_gradient_that_reads_no_input_knows_its_size():
    operator = tuner.pytorch.op(lambda x: topi.sum(x, 0))
    for n in 2, 3, 0, 5:
        assert_agree(operator, lambda x: x.sum(0), randn(n, 4))
    assert len(operator.kernels) == 4


def test_a_scan_of_changing_length_to_second_order():
    def step(h, row):
        return (topi.tanh(h + row),) * 2

    operator = tuner.pytorch.op(lambda h, x: adjoint.scan(step, h, x)[1])
    for n in 2, 5, 1:
        assert torch.autograd.gradcheck(operator, (randn(2), randn(n, 2)))
    assert torch.autograd.gradgradcheck(operator, (randn(2), randn(3, 2)))


def test_graphs_of_changing_size_keep_their_index_checks():
    @tuner.pytorch.op
    def segments(x, offsets):
        def total(i):
            k = te.reduce_axis((offsets[i], offsets[i + 1]))
            return te.sum(x[k], k)

        return te.compute((offsets.shape[0] - 1,), total)

    def plain(x, offsets):
        return torch.segment_reduce(x, "sum", offsets=offsets)

    for offsets in [0, 2, 5], [0, 0, 3, 7], [0, 1, 2, 3, 9], [0, 4]:
        assert_agree(segments, plain, randn(offsets[-1]), torch.tensor(offsets))
    assert len(segments.kernels) == 4
    with pytest.raises(IndexError, match="'x'"):
        segments(randn(6), torch.tensor([0, 1, 7]))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_with_dynamic_shapes_compiles_once(backend):
    operator, counter = tuner.pytorch.op(distance), CompileCounterWithBackend(backend)
    compiled = torch.compile(
        lambda a, b: operator(a.sin(), b) * 2, dynamic=True, fullgraph=True, backend=counter
    )
    for batch, length in (3, 4), (6, 7), (2, 19), (9, 9):
        assert_agree(
            compiled,
            lambda a, b: plain_distance(a.sin(), b) * 2,
            randn(batch, length, 8),
            randn(5, 8),
        )
    assert counter.frame_count == 1 and len(operator.kernels) == 2


def test_tuning_at_one_size_serves_the_others():
    operator, b = tuner.pytorch.op(distance), torch.randn(64, 32)
    operator.tune(torch.randn(4, 64, 32), b, trials=2)
    a = torch.randn(4, 80, 32)
    torch.testing.assert_close(operator(a, b), plain_distance(a, b))
    symbolic = operator.kernels[-1]
    assert symbolic.signature.sizes
    assert {origin.nearest for origin in symbolic.origins} == {"4x64x32, 64x32"}
