"""The CUDA runtime's users, on mock GPUs: also hosts that no one machine could be."""

import sys

import mock_gpus
import pytest
from cuda_tools import needs_emulator
from tuning_helpers import run_python
from tvm import te, topi

import tuner
from schedules.gpus import architectures, runs_on

pytestmark = [
    needs_emulator,
    pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux"),
]


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return mock_gpus.install(tmp_path_factory.mktemp("mock"))


@pytest.mark.skipif(bool(architectures()), reason="they run on the real one")
def test_the_tests_for_a_gpu_pass_on_a_mock(mock):
    tests = mock_gpus.HERE / "test_kernels_on_real_gpu.py"
    report = run_python(f"import pytest; exit(pytest.main([{str(tests)!r}]))", **mock)
    assert "passed" in report and "skipped" not in report


def test_each_gpu_is_planned_tuned_and_logged_as_itself(mock, tmp_path):
    script = f"""
import os, pytest, tvm
from tuning_helpers import *
kernel = tuner.tune(*product(8, 8, 8), "cuda:1", trials=3, workers=3, log={str(tmp_path / "log")!r})
assert {{(t.target["arch"], t.device) for t in trials_in({str(tmp_path / "log")!r})}} == {{
    ("sm_90", "Mock 90, 4 SMs")
}}
users = {{tuple(line.split()[:2]) for line in open(os.environ["MOCK_LOG"])}}
assert [gpu for process, gpu in users] == ["1"], "one process holds the data, on its own GPU"

assert_multiplies(kernel, 8, 8, 8)
on = lambda gpu: [tvm.runtime.tensor(a, tvm.cuda(gpu)) for a in normal((8, 8), (8, 8))]
assert kernel(*on(2))[0].device == tvm.cuda(2)
with pytest.raises(tuner.HardwareError, match="is for sm_90, and cuda:0 is sm_80"):
    kernel(*on(0))
with pytest.raises(ValueError, match="there is no cuda:3"):
    tuner.compile(*product(), "cuda:3")
"""
    run_python(script, **mock | {"MOCK_GPUS": "80 90 90", "MOCK_LOG": str(tmp_path / "memory")})


@pytest.mark.skipif(bool(architectures()), reason="the files are to hold CUDA C")
def test_a_tensor_core_kernel_loads_only_where_it_can_run(mock, tmp_path):
    a, b = te.placeholder((4096, 4096), "float16"), te.placeholder((4096, 4096), "float16")
    targets = {"large": {"arch": "sm_80"}}
    targets["portable"] = {"arch": "sm_80", "max_shared_memory_per_block": 99 * 2**10}
    for name, target in targets.items():
        tuner.compile([a, b], [topi.matmul(a, b)], {"kind": "cuda", **target}).save(tmp_path / name)
    script = f"""
import pytest, tuner
with pytest.raises(tuner.HardwareError, match="is sm_120, which lacks.*shared memory"):
    tuner.load({str(tmp_path / "large")!r})
assert tuner.load({str(tmp_path / "portable")!r}).signature
"""
    run_python(script, **mock | {"MOCK_GPUS": "120"})


def test_a_runtime_off_the_loaders_path_is_found_after_tvm_was_imported(mock, tmp_path):
    (tmp_path / "libcudart.so.13").touch()  # hides every other copy from the loader
    script = """
import ctypes, os, types, tvm
assert not tvm.cuda().exist
find = lambda name: ctypes.CDLL(f"{os.environ['MOCK_FOLDER']}/lib{name}.so.13")
sys.modules["cuda.pathfinder"] = types.SimpleNamespace(load_nvidia_dynamic_lib=find)
from tuning_helpers import *
assert_multiplies(tuner.compile(*product(), "cuda"))
"""
    run_python(script, **mock | {"LD_LIBRARY_PATH": f"{tmp_path}:{mock['LD_LIBRARY_PATH']}"})


@pytest.mark.parametrize(
    ("arch", "gpu", "runs"),
    [
        ("sm_80", "sm_89", True),
        ("sm_86", "sm_80", False),
        ("sm_80", "sm_90", False),
        ("sm_90a", "sm_90", True),
        ("sm_100a", "sm_103", False),
        ("sm_100f", "sm_103", True),
        ("sm_100", "sm_120", False),
    ],
)
def test_machine_code_runs_within_its_generation(arch, gpu, runs):
    assert runs_on(arch, gpu) == runs
