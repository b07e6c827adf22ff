import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))  # for schedule_tools

from cuda_tools import H100, emulate, emulator_for, needs_emulator, needs_gpu, on_gpu, run_on_gpu


@pytest.fixture(
    params=[
        pytest.param(emulate, id="emulator", marks=needs_emulator),
        pytest.param(run_on_gpu, id="real_gpu", marks=needs_gpu),
    ]
)
def run(request):
    """Runs (inputs, outputs, arrays, seed=None), once in the emulator and once on a GPU."""
    return request.param


@pytest.fixture(
    params=[
        pytest.param((H100, emulator_for), id="emulator", marks=needs_emulator),
        pytest.param(("cuda", on_gpu), id="real_gpu", marks=needs_gpu),
    ]
)
def device(request):
    """For a test that makes its own plan: the target, and what gives a function of arrays."""
    return request.param
