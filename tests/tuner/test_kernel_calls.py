import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm
from tuning_helpers import assert_multiplies, normal, product
from tvm import te, topi

import tuner
from tuner import buffers

SHAPE = (24, 24)


@pytest.fixture(scope="module")
def kernel():
    """(x + y^T, x y): the first output is wrong if it overwrites y."""
    x, y = te.placeholder(SHAPE, name="x"), te.placeholder(SHAPE, name="y")
    total = te.compute(SHAPE, lambda i, j: x[i, j] + y[j, i], name="total")
    return tuner.compile(
        [x, y], [total, te.compute(SHAPE, lambda i, j: x[i, j] * y[i, j], name="both")]
    )


def doubling(shape, dtype="float32"):
    x = te.placeholder(shape, dtype, "x")
    return tuner.compile([x], [te.compute(shape, lambda *i: x[i] + x[i])])


def assert_right(results, x, y):
    np.testing.assert_array_equal(results[0], x + y.T)
    np.testing.assert_array_equal(results[1], x * y)


def at_byte_offset(x, offset):
    moved = np.empty(x.nbytes + offset, "uint8")[offset:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = {
    "off the vector boundary": lambda x: at_byte_offset(x, 4),
    "off the element boundary": lambda x: at_byte_offset(x, 1),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "big-endian": lambda x: x.astype(">f4"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_numpy_layout(kernel, layout):
    x, y = map(LAYOUTS[layout], normal(SHAPE, SHAPE))
    assert_right(kernel(x, y), x, y)


def test_results_are_of_the_inputs_kind(kernel):
    x, y = normal(SHAPE, SHAPE)
    results = kernel(torch.tensor(x, requires_grad=True), torch.tensor(y.T.copy()).T)
    assert all(type(result) is torch.Tensor for result in results)
    assert_right(results, x, y)
    results = kernel(tvm.runtime.tensor(x), y)
    assert all(isinstance(result, tvm.runtime.Tensor) for result in results)
    assert_right([result.numpy() for result in results], x, y)


def test_any_dlpack_producer(kernel):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, y = normal(SHAPE, SHAPE)
    assert_right(kernel(Foreign(x), Foreign(y)), x, y)


def test_scalars_fill_0d_inputs():
    kernel = doubling(())
    assert kernel(1.5) == kernel(np.float32(1.5)) == kernel(np.array(1.5, "float32")) == (3,)


@pytest.mark.parametrize("size", [5, 1 << 16])
def test_bfloat16(size):
    kernel, values = doubling((size,), "bfloat16"), np.arange(size) % 100
    (result,) = kernel(values.astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(result.astype(int), 2 * values)
    (result,) = kernel(torch.tensor(values, dtype=torch.bfloat16))
    np.testing.assert_array_equal(result.int(), 2 * values)


def test_mistakes_name_the_argument(kernel):
    x, y = normal(SHAPE, SHAPE)
    with pytest.raises(
        ValueError, match=r"input 1 \('y'\) must have shape \(24, 24\), not \(3, 24\)"
    ):
        kernel(x, y[:3])
    with pytest.raises(TypeError, match=r"'x'\) must be float32, not float64"):
        kernel(x.astype("float64"), y)
    with pytest.raises(TypeError, match=r"'y'\) must be an array, not list"):
        kernel(x, y.tolist())
    with pytest.raises(TypeError, match=r"each of \(x, y\); got 1"):
        kernel(x)
    with pytest.raises(ValueError, match=r"'y'\) must be on cpu, not meta"):
        kernel(x, torch.empty(SHAPE, device="meta"))
    with pytest.raises(ValueError, match=r"out\[1\] \('both'\) must have shape"):
        kernel(x, y, out=(x.copy(), x[0].copy()))
    with pytest.raises(ValueError, match=r"out\[0\] \('total'\) is read-only"):
        kernel(x, y, out=(np.broadcast_to(x, SHAPE), x.copy()))


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("where", ["fresh", "inputs", "strided", "overlapping"])
def test_out(kernel, convert, where):
    x, y = normal(SHAPE, SHAPE)
    memory = convert(np.concatenate([x, y, np.zeros((48, 24), "float32")]))
    a, b, c, d = (memory[n : n + 24] for n in range(0, 96, 24))
    out = {
        "fresh": (c, d),
        "inputs": (b, a),
        "strided": (c.T, d.T),
        "overlapping": (memory[36:60], d),
    }[where]
    results = kernel(a, b, out=out)
    assert results[0] is out[0] and results[1] is out[1]
    assert_right(results, x, y)


def test_autograd_notices_out():
    x = torch.ones(5, requires_grad=True)
    saved = torch.ones(5)
    loss = (x * saved).sum()
    doubling((5,))(torch.ones(5), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_kernel_serves_every_size():
    kernel = tuner.compile(*product(te.var("batch")))
    for rows in (0, 1, 7, 130):
        assert_multiplies(kernel, rows)


def test_sizes_must_agree():
    n = te.var("n")
    x, y = te.placeholder((n,), name="x"), te.placeholder((n,), name="y")
    kernel = tuner.compile([x, y], [te.compute((n,), lambda i: x[i] - y[i])])
    with pytest.raises(ValueError, match=r"'y'\) must have shape \(n,\) with n = 3, not \(4,\)"):
        kernel(*normal(3, 4))


def test_sizes_are_solved_for():
    n = te.var("n")
    x = te.placeholder((2 * n + 1,), name="x")
    kernel = tuner.compile([x], [te.compute((n + 1,), lambda i: x[2 * i])])
    np.testing.assert_array_equal(kernel(np.arange(7, dtype="float32"))[0], [0, 2, 4, 6])
    with pytest.raises(ValueError, match="'x'"):
        kernel(np.arange(6, dtype="float32"))


def test_sizes_that_no_shape_fixes_are_passed():
    n = te.var("n")
    x = te.placeholder((n // 2,), name="x")
    kernel = tuner.compile([x], [te.compute((n // 2,), lambda i: x[i] * n)])
    ones = np.ones(3, "float32")
    with pytest.raises(ValueError, match="pass sizes="):
        kernel(ones)
    assert [kernel(ones, sizes={"n": n})[0][0] for n in (6, 7)] == [6, 7]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_outputs_are_recycled_only_once_every_view_is_gone(convert):
    kernel, x = doubling((300, 300)), convert(np.ones((300, 300), "float32"))

    def address(array):
        return array.data_ptr() if torch.is_tensor(array) else array.ctypes.data

    view = kernel(x)[0][:1].T
    first = address(view)
    assert first % 64 == 0
    gc.collect()
    other = kernel(x + 1)[0]
    assert address(other) != first and (view == 2).all()
    del view
    assert address(kernel(x)[0]) == first


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "MAX_IDLE_BYTES", 1 << 20)
    arrays = [buffers.empty((1 << 16,), np.dtype("float32")) for _ in range(10)]
    del arrays
    assert 0 < buffers.idle_bytes() <= 1 << 20


def test_calls_from_several_threads():
    kernel = tuner.compile(*product(256, 40, 256))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: assert_multiplies(kernel, 256, 40, 256), range(32)))


def test_a_forked_child_can_call_a_parallel_kernel():
    kernel, x = doubling((1024, 1024)), np.ones((1024, 1024), "float32")
    kernel(x)
    child = multiprocessing.get_context("fork").Process(target=kernel, args=[x], daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_size_may_be_in_no_shape():
    x, m = te.placeholder((3,)), te.var("m")
    kernel = tuner.compile([x], [te.compute((3,), lambda i: x[i] * (i + m))], sizes={"m": 5})
    for size in 5, np.int64(7):
        assert kernel(np.ones(3, "f4"), sizes={"m": size})[0].tolist() == [size, size + 1, size + 2]


def test_a_bfloat16_array_of_jax():
    jnp = pytest.importorskip("jax.numpy")
    x = te.placeholder((3,), "bfloat16")
    assert tuner.compile([x], [x + x])(jnp.arange(3, dtype="bfloat16"))[0].tolist() == [0, 2, 4]


def test_the_bare_function_checks_each_of_many_arguments():
    rows = te.var("rows")
    inputs = [te.placeholder((rows, 2), name=f"x{n}") for n in range(40)]
    kernel = tuner.compile(inputs, [topi.concatenate(inputs, 1)])
    arrays, out = list(np.random.rand(40, 3, 2).astype("float32")), np.empty((3, 80), "float32")
    kernel.function(*arrays, out)
    np.testing.assert_array_equal(out, np.concatenate(arrays, 1))
    assert kernel.source().count("_checks") > 10
    wrong = [np.ones((4, 2), "float32"), np.ones((3, 2)), np.ones((2, 3), "float32").T, None]
    for position, array in zip((39, 20, 1, 33), wrong, strict=True):
        with pytest.raises((TypeError, ValueError), match=f"argument #{position}"):
            kernel.function(*arrays[:position], array, *arrays[position + 1 :], out)
