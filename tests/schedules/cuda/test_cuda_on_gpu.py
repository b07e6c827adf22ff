"""What only a GPU can check. The tests that take `run` also run on one, as "real_gpu"."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from cuda_tools import needs_gpu, run_on_gpu
from tvm import te, topi

pytestmark = needs_gpu

_SHARES = 3  # so that several cores build


def test_an_element_beyond_32_bits_is_reached_on_a_real_gpu():
    x = te.placeholder((2**16 + 1, 2**15), "int8")
    values = np.zeros((2**16 + 1, 2**15), "i1")
    values[-1, -1] = 5
    (top,) = run_on_gpu([x], [topi.max(x, 1)], [values])
    assert top[-1] == 5 and not top[:-1].any()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is missing")
@pytest.mark.parametrize("share", range(_SHARES))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing_on_a_real_gpu(tool, share):
    script = f"""
import sys
sys.modules["torch"], sys.path[:] = None, {sys.path!r}
from cuda_tools import run_on_gpu
from small_workloads import SMALL, workload_case
for seed, name in list(enumerate(SMALL))[{share}::{_SHARES}]:
    run_on_gpu(*workload_case(name, 1))
    run_on_gpu(*workload_case(name, seed), seed)
from tensor_programs import CHAINS, CONTRACTIONS, step_of
case = [CHAINS["deep"], CHAINS["relative"], CONTRACTIONS["convolution"]][{share}]
run_on_gpu(*step_of(case, "bfloat16")[:3])
"""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", sys.executable, "-c"]
    done = subprocess.run([*command, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
