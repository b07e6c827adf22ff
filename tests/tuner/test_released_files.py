"""Files that commit fabbcdd wrote: tuning log 1 and saved kernel 1."""

import platform
import sys
from pathlib import Path

import numpy as np
import pytest
from tuning_helpers import normal
from tvm import te, topi

import tuner

RELEASED = Path(__file__).parents[1] / "released"

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="they are for x86-64 Linux"
)


def assert_centres(kernel):
    (x,) = normal((4096, 8))
    np.testing.assert_allclose(kernel(x)[0], x - x.mean(0, "f8"), atol=1e-5)


def test_a_saved_kernel_runs():
    assert_centres(tuner.load(RELEASED / "centre_x86_64.so"))


def test_a_log_opens_whole_and_still_gives_its_configs():
    log = RELEASED / "centre.jsonl"
    *_, step = records = tuner.read_log(log)
    x = te.placeholder((4096, 8), name="x")

    kernel = tuner.compile(
        [x], [x - topi.sum(x, 0) / 4096.0], step.target, log=log, device=step.device
    )

    assert len(records) == len(log.read_text().splitlines())
    assert {origin.kernel: origin.config for origin in kernel.origins} == step.configs
    assert_centres(kernel)
