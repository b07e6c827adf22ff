"""Small programs, and ways to run Python in another process."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from tvm import te

import tuner
from tuner.cli.examples import l1_distance, matmul
from tuner.log.records import KernelRecord

HERE = Path(__file__).parent
# TVM would spend seconds importing torch.
PRELUDE = "import sys; sys.modules['torch'] = None; import tvm_ffi; del sys.modules['torch']\n"


def product(rows=48, inner=40, columns=56):
    a, b = te.placeholder((rows, inner), name="a"), te.placeholder((inner, columns), name="b")
    return [a, b], [matmul(a, b)]


def distance_step():
    a, b = te.placeholder((40, 24), name="a"), te.placeholder((56, 24), name="b")
    return tuner.training_step([a, b], l1_distance(a, b))


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_multiplies(kernel, rows=48, inner=40, columns=56):
    a, b = normal((rows, inner), (inner, columns))
    np.testing.assert_allclose(kernel(a, b)[0], a.astype("float64") @ b, atol=1e-4)


def trials_in(log):
    return [record for record in tuner.read_log(log) if isinstance(record, KernelRecord)]


def environment(**extra):
    return (
        os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE.parent.parent), str(HERE)])} | extra
    )


def run_python(code, prelude=PRELUDE, **extra):
    done = subprocess.run(
        [sys.executable, "-c", prelude + code],
        env=environment(**extra),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def workers_under(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [
        c for c in children if not is_gone(c) and any("worker" in part for part in c.cmdline()[1:4])
    ]
