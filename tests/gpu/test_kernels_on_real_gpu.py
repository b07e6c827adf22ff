"""Compiling, calling, saving and tuning on a GPU. Without one, test_mock_gpus.py runs these."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from cuda_tools import needs_gpu
from test_released_files import RELEASED, assert_centres
from tuning_helpers import assert_multiplies, distance_step, normal, product, trials_in
from tvm import relax, te, topi

import tuner
from schedules import Machine
from tuner.checking import place as places
from tuner.checking.place import Place
from tuner.checking.tolerance import Expected
from tuner.cli.examples import l1_distance

pytestmark = needs_gpu


def with_scratch():
    """The totals of columns are needed again, and their rows are a symbolic size."""
    x = te.placeholder((te.var("rows"), 8), name="x")
    running = topi.cumsum(x * 2, 0)
    return [x], [running - topi.sum(running, 0)]


def assert_with_scratch(call):
    for rows in (3, 300, 1):
        (x,) = normal((rows, 8))
        running = 2 * x.astype("f8").cumsum(0)
        np.testing.assert_allclose(call(x), running - running.sum(0), rtol=1e-4, atol=1e-2)


def test_numpy_and_tvm_arrays():
    kernel = tuner.compile(*product(), "cuda")
    assert_multiplies(kernel)
    a, b = normal((48, 40), (40, 56))
    (result,) = kernel(*(tvm.runtime.tensor(array, tvm.cuda()) for array in (a, b)))
    assert result.device == tvm.cuda()
    np.testing.assert_allclose(result.numpy(), a.astype("f8") @ b, atol=1e-4)
    assert_multiplies(tuner.compile(*product(), "cuda"))  # from the disk cache


def test_scratch_may_be_handed_in_and_is_not_overrun():
    kernel = tuner.compile(*with_scratch(), "cuda")
    module = kernel.code.module

    def call(x):
        arrays = [tvm.runtime.tensor(x, tvm.cuda()) for _ in range(2)]
        size = module["main_scratch_bytes"](*arrays)
        assert size >= x.nbytes
        scratch = tvm.runtime.tensor(np.full(size + 4096, 0xFF, "u1"), tvm.cuda())
        module["main_with_scratch"](*arrays, scratch)
        assert (scratch.numpy()[size:] == 0xFF).all()
        return arrays[1].numpy()

    assert_with_scratch(call)


def test_a_saved_kernel_loads_and_its_main_needs_no_scratch_from_the_caller(tmp_path):
    tuner.compile(*with_scratch(), "cuda").save(tmp_path / "k.so")
    kernel, module = tuner.load(tmp_path / "k.so"), tvm.runtime.load_module(str(tmp_path / "k.so"))

    def call_main(x):
        arrays = [tvm.runtime.tensor(x, tvm.cuda()) for _ in range(2)]
        module["main"](*arrays)
        return arrays[1].numpy()

    assert_with_scratch(lambda x: kernel(x)[0])
    assert_with_scratch(call_main)


def test_an_index_out_of_range_is_an_error_by_the_next_call(tmp_path):
    table, ids = te.placeholder((te.var("n"), 4), name="table"), te.placeholder((3,), "int64")
    tuner.compile([table, ids], [topi.take(table, ids, axis=0)], "cuda").save(tmp_path / "k.so")
    kernel, (rows,) = tuner.load(tmp_path / "k.so"), normal((5, 4))
    good, bad = np.array([4, 0, 2]), np.array([4, 5, 2])

    with pytest.raises(IndexError, match="reads 'table' at an index that is out of range"):
        kernel(rows, bad)
    np.testing.assert_array_equal(kernel(rows, good)[0], rows[good])

    kernel(*(tvm.runtime.tensor(array, tvm.cuda()) for array in (rows, bad)))
    tvm.cuda().sync()
    with pytest.raises(IndexError, match="reads 'table'"):
        assert_multiplies(tuner.compile(*product(), "cuda"))


def test_sizes_that_do_not_fit_are_refused_before_any_launch():
    a, b = (te.placeholder((te.var(size),), name=name) for name, size in ("an", "bm"))
    kernel = tuner.compile([a, b], [te.compute(a.shape, lambda i: a[i] + b[i // 2])], "cuda")
    assert kernel(np.ones(8, "f4"), np.ones(4, "f4"))[0].tolist() == [2] * 8
    with pytest.raises(ValueError, match=r"reads 'b' beyond its end.*n = 8, m = 3"):
        kernel(np.ones(8, "f4"), np.ones(3, "f4"))


def test_a_released_file_of_cuda_c_runs_on_a_later_generation():
    assert_centres(tuner.load(RELEASED / "centre_sm_75.so"))


def test_machine_code_of_another_generation_is_refused(tmp_path):
    other = "sm_80" if Machine.of("cuda").target["arch"] == "sm_75" else "sm_75"
    kernel = tuner.compile(*product(), {"kind": "cuda", "arch": other})
    kernel.save(tmp_path / "k.so")
    for use in lambda: assert_multiplies(kernel), lambda: tuner.load(tmp_path / "k.so"):
        with pytest.raises(tuner.HardwareError, match=f"the kernel is for {other}, and cuda:0 is"):
            use()


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16, "bool"])
def test_the_check_on_the_device_finds_one_wrong_element(dtype, monkeypatch):
    monkeypatch.setattr(places, "MAX_SIZE", 256 if dtype == "bool" else places.MAX_SIZE)
    place = Place(Machine.of("cuda"))
    right = (np.arange(600).reshape(20, 30) % 7).astype(dtype)
    wrong = right.copy()
    wrong[17, 4] = 0
    expected = Expected(place, place.put(right), [place.put(right)] * 2, 1e-5)

    assert expected.mismatch(place.put(right)) is None
    assert "element [17, 4]" in expected.mismatch(place.put(wrong))
    assert "element [0, 0]" in expected.mismatch(expected.poison())


def test_tuning_logs_its_trials_and_compile_finds_them(tmp_path):
    log, (a, b, head) = tmp_path / "log", normal((40, 24), (56, 24), (40, 56))

    tuned = tuner.tune(*distance_step(), "cuda", trials=4, workers=2, log=log)

    assert tuned.tuning.trials == 4 and not tuned.tuning.failures
    assert all(tvm.cuda().device_name in trial.device for trial in trials_in(log))
    kernel = tuner.compile(*distance_step(), "cuda", log=log)
    assert not any(origin.fallback for origin in kernel.origins)
    terms = np.sign(a[:, None] - b) * head[..., None].astype("f8")
    expected = np.abs(a[:, None] - b).sum(2), terms.sum(1), -terms.sum(0)
    for ours, theirs in zip(kernel(a, b, head), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_relax_module_and_its_gradient():
    def loss(a, b):
        return topi.sum(l1_distance(a, b))

    a, b = normal((9, 12), (7, 12))
    builder = relax.BlockBuilder()
    parameters = [relax.Var("p", relax.TensorType(x.shape, "float32")) for x in (a, b)]
    with builder.function("main", parameters):
        with builder.dataflow():
            total = builder.emit_output(tuner.relax.emit(builder, loss, *parameters))
        builder.emit_func_output(total)
    module = tuner.relax.link(relax.transform.Gradient("main")(builder.get()), "cuda")
    target = tvm.target.Target.from_device(tvm.cuda())
    machine = relax.VirtualMachine(tvm.compile(module, target), tvm.cuda())

    value, (da, db) = machine["main_adjoint"](*(tvm.runtime.tensor(x, tvm.cuda()) for x in (a, b)))

    signs = np.sign(a[:, None] - b)
    np.testing.assert_allclose(value.numpy(), np.abs(a[:, None] - b).sum(), rtol=1e-5)
    np.testing.assert_array_equal(da.numpy(), signs.sum(1))
    np.testing.assert_array_equal(db.numpy(), -signs.sum(0))
