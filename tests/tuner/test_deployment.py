import os
import zipfile
from pathlib import Path

import msgspec
import pytest
import tvm
from tuning_helpers import assert_multiplies, normal, product, run_python
from tvm import te

import tuner
from tuner.building import cache, compiler
from tuner.runtime import hardware
from tuner.runtime.binary import Binary

CUDA = {"kind": "cuda", "arch": "sm_90"}
without_gpu = pytest.mark.skipif(tvm.cuda().exist, reason="this machine has a GPU")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "product.so"
    tuner.compile(*product(te.var("batch"))).save(path)
    return path


def test_a_saved_kernel_loads_without_xgboost_or_a_compiler(saved):
    run_python(
        "sys.modules['xgboost'] = None\n"
        "from tuning_helpers import *\n"
        f"assert_multiplies(tuner.load({str(saved)!r}), 13)",
        PATH="",
    )


def test_a_saved_kernel_runs_on_the_tvm_runtime_alone(saved):
    run_python(
        "import ctypes, importlib.util, numpy as np, tvm_ffi\n"
        "(folder,) = importlib.util.find_spec('tvm').submodule_search_locations\n"
        "ctypes.CDLL(folder + '/lib/libtvm_runtime.so', ctypes.RTLD_GLOBAL)\n"
        "a, b, c = (np.ones(shape, 'float32') for shape in [(900, 40), (40, 56), (900, 56)])\n"
        f"module = tvm_ffi.load_module({str(saved)!r})\n"
        "module['main'](a, b, c)\n"
        "assert (c == 40).all() and not {'tvm', 'tuner'} & sys.modules.keys()"
    )


def test_a_loaded_kernel_keeps_its_source_names_and_saves_again(saved, tmp_path):
    tuner.load(saved).save(tmp_path / "again")
    kernel = tuner.load(tmp_path / "again")
    assert kernel.source() == tuner.compile(*product(te.var("batch"))).source()
    with pytest.raises(ValueError, match="'b'"):
        kernel(*normal((3, 40), (4, 4)))


def test_a_file_saved_over_gives_the_new_kernel(tmp_path):
    kernels = []
    for rows in (48, 5):
        tuner.compile(*product(rows)).save(tmp_path / "k.so")
        kernels.append(tuner.load(tmp_path / "k.so"))
    assert_multiplies(kernels[0], 48)
    assert_multiplies(kernels[1], 5)


def test_the_function_can_be_renamed(tmp_path):
    for _ in ("built", "cached"):
        tuner.compile(*product(), symbol="multiply").save(tmp_path / "k.so")
        assert tvm.runtime.load_module(str(tmp_path / "k.so")).implements_function("multiply")
        assert_multiplies(tuner.load(tmp_path / "k.so"))


def test_missing_instructions_are_an_error(saved, monkeypatch):
    needed = tuner.load(saved).code.requirements.cpu_features[0]
    monkeypatch.setattr(hardware, "absent_features", lambda: {needed})
    with pytest.raises(tuner.HardwareError, match=f"this CPU lacks: {needed}"):
        tuner.load(saved)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs an x86 host")
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"kind": "llvm", "mcpu": "bdver4"}, "lacks: .*xop"),
        ({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}, "for aarch64"),
    ],
)
def test_foreign_code_compiles_but_is_never_run(target, message):
    kernel, cached = (tuner.compile(*product(), target) for _ in range(2))
    assert "define" in kernel.source() == cached.source()
    with pytest.raises(tuner.HardwareError, match=message):
        assert_multiplies(kernel)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "not a kernel saved by te-adjoint"),
        (lambda content: b"text", "not a kernel saved by te-adjoint"),
        (lambda content: content[:2000] + b"xyz" + content[2003:], "checksum"),
    ],
)
def test_damaged_files_are_refused(saved, tmp_path, damage, message):
    (tmp_path / "k.so").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        tuner.load(tmp_path / "k.so")


def test_a_newer_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "k.so", "w") as archive:
        archive.writestr("kernel.json", msgspec.json.encode({"format": 2}))
        archive.writestr("source.txt", "")
    with pytest.raises(ValueError, match="format 2: upgrade"):
        tuner.load(tmp_path / "k.so")


@without_gpu
def test_cuda_without_a_gpu(tmp_path):
    with pytest.raises(RuntimeError, match="needs a GPU"):
        tuner.compile(*product(), "cuda")
    kernel = tuner.compile(*product(), CUDA)
    assert "__global__" in kernel.source()
    assert b"__global__" in Binary.of(kernel.code.module).device
    kernel.save(tmp_path / "k.so")
    for use in (
        lambda: assert_multiplies(kernel),
        lambda: tuner.load(tmp_path / "k.so"),
        lambda: tuner.tune(*product(), CUDA),
    ):
        with pytest.raises(tuner.HardwareError, match="needs a CUDA GPU"):
            use()


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_ADJOINT_CACHE", str(tmp_path))
    return lambda: list(tmp_path.glob("kernels/*"))


def test_a_cache_hit_skips_planning_and_needs_no_compiler(entries, monkeypatch):
    monkeypatch.setenv("PATH", "")
    first = tuner.compile(*product())
    monkeypatch.setattr(compiler, "Plan", None)
    again = tuner.compile(*product())
    assert (again.source(), again.origins) == (first.source(), first.origins)
    assert_multiplies(again)


def test_the_cache_tells_programs_targets_and_generators_apart(entries, monkeypatch):
    tuner.compile(*product(4, 4, 4))
    tuner.compile(*product(4, 4, 5))
    tuner.compile(*product(4, 4, 4), {"kind": "llvm", "num-cores": 77})
    monkeypatch.setattr(cache, "GENERATOR", "next release")
    tuner.compile(*product(4, 4, 4))
    assert len(entries()) == 4


def test_a_damaged_or_unusable_cache_only_costs_time(entries, monkeypatch):
    tuner.compile(*product(4, 4, 4))
    (entry,) = entries()
    entry.write_bytes(entry.read_bytes()[:100])
    assert_multiplies(tuner.compile(*product(4, 4, 4)), 4, 4, 4)
    monkeypatch.setenv("TE_ADJOINT_CACHE", str(Path(entry, "under a file")))
    assert_multiplies(tuner.compile(*product(4, 4, 4)), 4, 4, 4)


def test_the_cache_is_bounded(entries, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 4)
    kernel = tuner.compile(*product(4, 4, 4))
    for n in range(10):
        cache.store(cache.key_of(n), Binary.of(kernel.code.module), [])
    assert len(entries()) == 4
