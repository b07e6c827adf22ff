"""PyTorch operators on CUDA tensors: streams, threads, graphs and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from test_released_files import RELEASED
from tvm import te, topi

import tuner
from benchmarks.masked import causal_attention
from tuner.cli.examples import l1_distance, layer_norm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")

_SECOND = 2 * 10**9  # about, in a GPU's cycles


def chain(x, w):
    """Its inner product is scratch, forwards and backwards."""
    return topi.matmul(topi.tanh(topi.matmul(x, w)), w)


def plain_chain(x, w):
    return torch.tanh(x @ w) @ w


chain_op = tuner.pytorch.op(chain)


def leaves(*shapes, dtype=torch.float32):
    return [(torch.randn(s, dtype=dtype, device="cuda") / 4).requires_grad_() for s in shapes]


def step(function, inputs, head):
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, head)


def assert_right(results, reference, inputs, head):
    exact = [x.detach().double().requires_grad_() for x in inputs]
    for ours, theirs in zip(results, step(reference, exact, head.double()), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=1e-4)


def assert_steps_right(function, reference, inputs):
    head = torch.randn_like(reference(*inputs))
    assert_right(step(function, inputs, head), reference, inputs, head)


def chain_kernel():
    x, w = te.placeholder((te.var("rows"), 32)), te.placeholder((32, 32))
    return tuner.compile([x, w], [chain(x, w)], "cuda")


def test_values_and_gradients_of_dense_strided_and_misaligned_tensors():
    distance = tuner.pytorch.op(l1_distance)
    a, b, wide, flat = leaves((70, 36), (50, 36), (36, 50), (1 + 70 * 36,))
    for inputs in [a, b], [a, wide.T], [flat[1:].view(70, 36), b]:
        assert_steps_right(distance, lambda a, b: (a[:, None] - b).abs().sum(2), inputs)


def test_second_derivatives():
    inputs = leaves((3, 5), (5,), (5,), dtype=torch.float64)
    norm = tuner.pytorch.op(layer_norm)
    assert torch.autograd.gradcheck(norm, inputs)
    assert torch.autograd.gradgradcheck(norm, inputs)


def test_empty_tensors():
    x, w = leaves((0, 32), (32, 32))
    assert_steps_right(chain_op, plain_chain, [x, w])


def test_scratch_is_pytorchs_to_count_and_to_free():
    kernel, (x, w) = chain_kernel(), leaves((2**20, 32), (32, 32))
    out = kernel(x, w)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    kernel(x, w, out=out)

    assert torch.cuda.max_memory_allocated() >= allocated + x.nbytes
    assert torch.cuda.memory_allocated() == allocated
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved


def test_a_stream_waits_for_its_own_work_and_for_no_other():
    kernel, (x, w) = chain_kernel(), leaves((500, 32), (32, 32))
    busy, free = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in busy, free:  # loading code and growing a pool may wait for the whole GPU
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            kernel(x * 2, w)
    torch.cuda.synchronize()

    with torch.cuda.stream(busy):
        torch.cuda._sleep(2 * _SECOND)
        (late,) = kernel(x * 2, w)
    with torch.cuda.stream(free):
        (early,) = kernel(x, w)
    free.synchronize()

    assert not busy.query()
    torch.cuda.synchronize()
    torch.testing.assert_close(early, plain_chain(x, w), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(late, plain_chain(x * 2, w), rtol=1e-4, atol=1e-4)


def test_threads_train_on_streams_of_their_own():
    def train(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                assert_steps_right(chain_op, plain_chain, leaves((64, 32), (32, 32)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(train, range(4)))


def test_a_graph_replays_rightly_after_a_larger_call():
    kernel, (x, w, large) = chain_kernel(), leaves((64, 32), (32, 32), (2**18, 32))
    kernel(x[:1], w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (y,) = kernel(x, w)
    for _ in range(2):
        kernel(large, w)
        torch.cuda.empty_cache()
        bystander = torch.zeros_like(large)
        x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(y, plain_chain(x, w), rtol=1e-4, atol=1e-4)
        assert not bystander.any()


def test_a_graph_holds_a_training_step():
    inputs, head = leaves((64, 32), (32, 32)), torch.randn(64, 32, device="cuda")
    graphed = torch.cuda.make_graphed_callables(lambda x, w: chain_op(x, w), tuple(inputs))
    for _ in range(2):
        fresh = leaves((64, 32), (32, 32))
        assert_right(step(graphed, fresh, head), plain_chain, fresh, head)


def test_reduce_overhead_with_a_larger_call_between_replays():
    compiled = torch.compile(
        lambda x, w: chain_op(x.sin(), w), mode="reduce-overhead", fullgraph=True
    )
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_steps_right(
            compiled, lambda x, w: plain_chain(x.sin(), w), leaves((64, 32), (32, 32))
        )
        chain_op(*leaves((2**16, 32), (32, 32)))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("lower", [torch.float16, torch.bfloat16])
def test_autocast(lower):
    x, w = leaves((64, 32), (32, 32))
    with torch.autocast("cuda", lower):
        wide = chain_op(x.to(lower), w)
        narrow = tuner.pytorch.op(chain, autocast="lower")(x, w)
    exact = [each.to(lower).double() for each in (x, w)]

    assert (wide.dtype, narrow.dtype) == (torch.float32, lower)
    torch.testing.assert_close(wide.double(), plain_chain(exact[0], w.double()), rtol=0, atol=1e-5)
    rounding = 4 * torch.finfo(lower).eps
    torch.testing.assert_close(narrow.double(), plain_chain(*exact), rtol=rounding, atol=rounding)
    assert torch.autograd.grad(narrow.sum(), w)[0].dtype == torch.float32


def test_a_bad_label_is_an_error_at_a_later_call_and_nothing_waits_for_it():
    pick = tuner.pytorch.op(lambda z, label: te.compute(label.shape, lambda n: z[n, label[n]]))
    z, good = torch.randn(2, 10, device="cuda"), torch.tensor([9, 0], device="cuda")
    bad = good + 1
    pick(z, good)

    torch.cuda._sleep(_SECOND)
    pick(z, bad)

    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="reads 'z' at an index that is out of range"):
        pick(z, good)
    assert pick(z, good).tolist() == [z[0, 9].item(), z[1, 0].item()]


def test_an_operator_tunes_on_its_tensors(tmp_path):
    tuned, inputs = tuner.pytorch.op(chain, log=tmp_path / "log"), leaves((64, 32), (32, 32))
    tuned.tune(*inputs, trials=3)
    assert [kernel.tuning.trials for kernel in tuned.kernels] == [1, 2]
    assert_steps_right(tuned, plain_chain, inputs)


def test_a_released_kernel_is_right_on_two_streams():
    kernel, results = tuner.load(RELEASED / "centre_sm_75.so"), []
    inputs = [torch.randn(4096, 8, device="cuda") + n for n in range(2)]
    torch.cuda.synchronize()
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            results += kernel(x)
    torch.cuda.synchronize()
    for x, y in zip(inputs, results, strict=True):
        torch.testing.assert_close(y, x - x.mean(0), rtol=0, atol=1e-5)


@pytest.mark.parametrize("spread", [1, 8])
def test_attention_in_bfloat16_is_as_close_as_pytorchs_and_saves_no_plane(spread):
    """With large scores, a maximum that was saved in 16 bits would show in the gradients."""

    def fused(q, k, v):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q[None], k[None], v[None], is_causal=True)[0]

    q, k, v, head = (torch.randn(4, 2048, 64, device="cuda").bfloat16() for _ in range(4))
    inputs = [x.requires_grad_() for x in (q * spread, k, v)]
    operator = tuner.pytorch.op(causal_attention)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()

    ours = step(operator, inputs, head)

    assert torch.cuda.max_memory_allocated() - held < 4 * 2048 * 2048
    right = step(fused, [x.detach().double().requires_grad_() for x in inputs], head.double())
    for mine, theirs, exact in zip(ours, step(fused, inputs, head), right, strict=True):
        assert (mine - exact).norm() <= 2 * (theirs - exact).norm()


def test_tf32_follows_pytorchs_setting():
    operator, (a, b) = tuner.pytorch.op(topi.matmul), leaves((256, 256), (256, 256))
    exact, errors = a.double() @ b.double(), []
    for setting in "highest", "high", "highest":
        torch.set_float32_matmul_precision(setting)
        errors.append(((operator(a, b) - exact).norm() / exact.norm()).item())
    assert errors[0] == errors[2] < 1e-6 < errors[1] < 1e-4
