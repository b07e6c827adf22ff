"""A read or a scatter outside its tensor is an error, unless a guard keeps it from being made."""

import numpy as np
import pytest
from tuning_helpers import normal
from tvm import te, topi

import adjoint
import tuner
from benchmarks.workloads import WORKLOADS
from schedules import Program

(LOGITS,) = normal((4, 10))


def picking(element, dtype="int64"):
    z, label = te.placeholder((4, 10), name="z"), te.placeholder((4,), dtype, name="label")
    picked = te.compute((4,), lambda n: element(z, label, n), name="picked")
    kernel = tuner.compile(*tuner.training_step([z, label], picked))
    return lambda *labels: kernel(LOGITS, np.array(labels, dtype), np.ones(4, "f4"))


@pytest.mark.parametrize("dtype", ["int64", "int32", "int8"])
def test_a_bad_label_names_the_tensor_and_the_remedy(dtype):
    step = picking(lambda z, label, n: z[n, label[n]], dtype)
    limits = np.iinfo(dtype)
    for bad in 10, -1, limits.max, limits.min:
        with pytest.raises(IndexError, match=r"'picked' reads 'z'.*dimension 1.* 10.*or_zero"):
            step(0, 9, bad, 3)
    assert step(0, 9, 2, 3)[0].tolist() == LOGITS[range(4), [0, 9, 2, 3]].tolist()


def test_or_zero_reads_zero_and_sends_no_gradient():
    picked, gradient = picking(lambda z, label, n: adjoint.or_zero(z[n, label[n]]))(1, -100, 10, 9)
    assert picked.tolist() == [LOGITS[0, 1], 0, 0, LOGITS[3, 9]]
    assert np.argwhere(gradient).tolist() == [[0, 1], [3, 9]]
    with pytest.raises(TypeError, match="one element of a tensor"):
        adjoint.or_zero(te.placeholder((3,)))


@pytest.mark.parametrize(
    "guarded",
    [
        lambda read, label: te.if_then_else(label == -100, 0.0, read),
        lambda read, label: te.if_then_else(te.all(label >= 0, read > -9), read, 0.0),
        lambda read, label: te.if_then_else(label.astype("float32") > -0.5, read, 0.0),
    ],
)
def test_a_guard_excuses_only_the_reads_that_it_skips(guarded):
    step = picking(lambda z, label, n: guarded(z[n, label[n]], label[n]))
    assert step(1, -100, 2, 9)[0].tolist() == [LOGITS[0, 1], 0, LOGITS[2, 2], LOGITS[3, 9]]
    with pytest.raises(IndexError, match="reads 'z'"):
        step(1, -100, 10, 9)


def test_indices_from_inlined_stages_reductions_and_floats_are_checked():
    x, at = te.placeholder((6,), name="x"), te.placeholder((2, 3), name="at")
    doubled, where = topi.multiply(x, 2), topi.cast(topi.sum(at, 1), "int32")
    kernel = tuner.compile([x, at], [te.compute((2,), lambda i: doubled[where[i]])])
    values = np.arange(6, dtype="f4")
    assert kernel(values, np.full((2, 3), 1.9, "f4"))[0].tolist() == [10, 10]
    with pytest.raises(IndexError, match="reads 'T_multiply'"):
        kernel(values, np.full((2, 3), 2, "f4"))


def test_a_saved_kernel_keeps_its_own_names_though_code_is_shared(tmp_path):
    for name in "first", 'se"cond':
        x, at = te.placeholder((6,), name=name), te.placeholder((), "int32")
        tuner.compile([x, at], [topi.take(x, at, axis=0)]).save(tmp_path / "k.so")
        with pytest.raises(IndexError, match=name):
            tuner.load(tmp_path / "k.so")(np.ones(6, "f4"), 6)


@pytest.mark.parametrize("bad", [2, -3, 10**9])
def test_a_scatter_out_of_range_writes_nowhere(bad):
    data = te.placeholder((3, 2), name="data")
    at, new = te.placeholder((3, 1), "int64"), te.placeholder((3, 1))
    whole, flat = te.placeholder((2, 3), "int64"), te.placeholder((3,))
    elements = tuner.compile([data, at, new], [topi.scatter_elements(data, at, new, 1, "add")])
    nd = tuner.compile([data, whole, flat], [topi.scatter_nd(data, whole, flat, "add")])
    zeros, sevens, out = np.zeros((3, 2), "f4"), np.full((3, 1), 7, "f4"), np.zeros((3, 2), "f4")

    with pytest.raises(IndexError, match="'data'"):
        elements(zeros, np.array([[bad], [0], [-1]]), sevens, out=out)
    assert out.tolist() == [[0, 0], [7, 0], [0, 7]]
    with pytest.raises(IndexError, match="'data'"):
        nd(zeros, np.array([[0, 1, 2], [bad, 0, 1]]), sevens[:, 0], out=out)
    assert out.tolist() == [[0, 0], [7, 0], [0, 7]]


@pytest.mark.parametrize("index", [lambda j: j // 2 + 3, lambda j: j * j, lambda j: j % 3 - 1])
def test_fixed_shapes_that_do_not_fit_are_refused_at_once(index):
    x = te.placeholder((4,), name="x")
    with pytest.raises(ValueError, match=r"reads 'x' at -?\d to \d along dimension 0"):
        tuner.compile([x], [te.compute((4,), lambda j: x[index(j)])])


def test_symbolic_sizes_that_do_not_fit_are_refused_at_the_call():
    a, b = te.placeholder((te.var("n"),), name="a"), te.placeholder((te.var("m"),), name="b")
    kernel = tuner.compile([a, b], [te.compute(a.shape, lambda i: a[i] + b[i] + b[i * i % 7])])
    for n, m in (8, 8), (0, 0), (2, 2), (3, 5), (5, 5):
        assert kernel(np.ones(n, "f4"), np.ones(m, "f4"))[0].tolist() == [3] * n
    for n, m in (8, 3), (1, 0), (3, 4):
        with pytest.raises(ValueError, match=f"reads 'b' beyond its end.*n = {n}, m = {m}"):
            kernel(np.ones(n, "f4"), np.ones(m, "f4"))


def test_only_reads_that_may_stray_cost_a_check():
    counts = {name: len(Program.from_te(*w.step()).checks) for name, w in WORKLOADS.items()}
    assert {name: n for name, n in counts.items() if n} == {"cross_entropy": 1, "embedding": 1}
