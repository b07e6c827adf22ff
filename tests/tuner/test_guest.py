"""The runtime in someone else's process: its threads, its memory and its environment."""

import copy
import gc
import pickle
import sys
import tempfile
import threading

import numpy as np
import psutil
import pytest
from tuning_helpers import assert_multiplies, product, run_python
from tvm import te, topi

import tuner
from schedules import resources
from schedules.machine import absent_on_arm
from tuner.host import loading

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")

START = """
import os
for name in "TVM_NUM_THREADS", "OMP_NUM_THREADS": os.environ.pop(name, None)
import time, numpy as np, tuner
from tvm import te, topi
environment, cores = dict(os.environ), os.sched_getaffinity(0)
x, ones = te.placeholder((2**20,)), np.ones(2**20, "float32")
kernel = tuner.compile([x], [topi.exp(x)])
kernel(ones)
"""


@on_linux
def test_workers_take_the_other_cores_and_nothing_else_changes():
    run_python(f"""{START}
from tuner.host import threads
assert len(threads._pool.workers) == tuner.runtime.hardware.available_cores() - 1
for core in cores if len(threads._pool.workers) == len(cores) - 1 else ():
    threads._current_core = lambda: core
    kernel(ones)
    pinned = [min(os.sched_getaffinity(worker)) for worker in threads._pool.workers]
    assert sorted(pinned) == sorted(cores - {{core}})
assert os.sched_getaffinity(0) == cores and os.environ == environment
assert not {{"xgboost", "distributed", "matplotlib"}} & sys.modules.keys()
""")


@on_linux
def test_workers_go_to_sleep_and_a_forked_child_then_computes_and_exits():
    run_python(f"""{START}
import psutil
time.sleep(0.1)
workers = tuner.host.threads._pool.workers
assert all(psutil.Process(worker).status() == "sleeping" for worker in workers)
if (child := os.fork()) == 0:
    sys.exit(0 if np.allclose(kernel(ones)[0], np.e) else 1)
assert psutil.Process(child).wait(60) == 0
""")


def test_many_callers_share_one_pool():
    kernel = tuner.compile(*product(256, 40, 256))
    assert_multiplies(kernel, 256, 40, 256)
    before, all_called, counts = psutil.Process().num_threads(), threading.Barrier(20), []

    def call():
        assert_multiplies(kernel, 256, 40, 256)
        all_called.wait(60)
        counts.append(psutil.Process().num_threads())

    callers = [threading.Thread(target=call) for _ in range(20)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, callers))
    assert len(counts) == 20 and max(counts) <= before + 20


@on_linux
@pytest.mark.parametrize("through_a_file", [False, True])
def test_scratch_is_reused_as_it_grows_and_then_returned(through_a_file, tmp_path):
    x = te.placeholder((te.var("n"),), "float64")
    totals = topi.cumsum(x)  # read from both ends, so it has to be stored
    ends = te.compute(x.shape, lambda i: te.max(totals[i], totals[x.shape[0] - 1 - i]))
    kernel = tuner.compile([x], [topi.max(ends)])
    if through_a_file:
        kernel.save(tmp_path / "k.so")
        kernel = tuner.load(tmp_path / "k.so")
    ones, resident = np.ones(2**23), lambda: psutil.Process().memory_info().rss
    kernel(ones[:1])
    gc.collect()
    tuner.buffers.release()
    before = resident()

    for n in range(2**23 - 4, 2**23 + 1):
        assert kernel(ones[:n])[0] == n

    assert 0.9 * ones.nbytes < resident() - before < 1.5 * ones.nbytes
    tuner.buffers.release()
    assert resident() - before < 0.1 * ones.nbytes


@on_linux
def test_dropped_kernels_are_unloaded(tmp_path):
    tuner.compile(*product()).save(tmp_path / "k.so")

    def regions_after_some():
        for _ in range(8):
            assert_multiplies(tuner.compile(*product()))
            assert_multiplies(tuner.load(tmp_path / "k.so"))
        gc.collect()
        return sum("x" in region.perms for region in psutil.Process().memory_maps(grouped=False))

    assert regions_after_some() >= regions_after_some()


@on_linux
def test_loading_needs_no_temporary_folder(tmp_path, monkeypatch):
    tuner.compile(*product()).save(tmp_path / "k.so")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_multiplies(tuner.compile(*product()))
    assert_multiplies(tuner.load(tmp_path / "k.so"))


def test_a_kernel_can_be_copied_and_pickled(tmp_path):
    kernel = tuner.compile(*product())
    kernel.save(tmp_path / "k.so")
    for original in kernel, tuner.load(tmp_path / "k.so"):
        for twin in copy.deepcopy(original), pickle.loads(pickle.dumps(original)):
            assert_multiplies(twin)
            assert twin.origins == kernel.origins
    (tmp_path / "pickle").write_bytes(pickle.dumps(kernel))
    loaded = f"pickle.load(open({str(tmp_path / 'pickle')!r}, 'rb'))"
    run_python(f"import pickle; from tuning_helpers import *; assert_multiplies({loaded})")


def test_any_flipped_byte_of_an_archive_is_harmless_or_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_ADJOINT_CACHE", str(tmp_path))
    tuner.compile(*product()).save(saved := tmp_path / "k.so")
    (entry,) = (tmp_path / "kernels").iterdir()
    for file in saved, entry:
        whole = file.read_bytes()
        for at in [*range(len(whole) - 140, len(whole)), *range(60)]:
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
            if file is entry:
                found = tuner.building.cache.fetch(entry.name)
                assert found is None or "define" in found[0].source
                continue
            try:
                assert_multiplies(tuner.load(saved))
            except ValueError as error:
                assert str(saved) in str(error)


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000", "a/memory.max": "4096"},
            2,
        ),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "4096"}, 1),
        (
            "2:cpu,cpuacct:/docker/x\n1:memory:/docker/x",
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
            3,
        ),
    ],
)
def test_a_containers_limits_are_kept(listing, files, cores, tmp_path, monkeypatch):
    texts = {"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{n}": t for n, t in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name in "TVM_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    assert (resources.available_cores(), resources.available_bytes()) == (cores, 4096)


def test_arm_extensions_that_linux_does_not_list_are_absent():
    assert absent_on_arm("Features\t: fp asimd asimdhp asimddp\n") == {"bf16", "sve", "sve2"}
    assert absent_on_arm("flags\t\t: fpu avx2\n") == set()


def test_llvm_text_that_has_changed_is_not_passed_over():
    with pytest.raises(RuntimeError, match="nothing is like"):
        loading.load_ir(f"load ptr, ptr @{loading.LAUNCH}", {loading.LAUNCH: 1})
