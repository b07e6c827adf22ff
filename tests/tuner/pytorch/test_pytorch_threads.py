import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tuner
from tuner.cli.examples import l1_distance

distance = tuner.pytorch.op(l1_distance)


@pytest.fixture
def inputs():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield torch.randn(300, 64), torch.randn(200, 64)
    torch.set_num_threads(threads)


def test_any_number_of_threads_gives_the_same_bits(inputs):
    results = []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        results.append(distance(*inputs))
    torch.testing.assert_close(results[0], torch.cdist(*inputs, p=1))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_no_second_pool_is_started(inputs):
    def started_by_a_call():
        torch.ones(2**20).exp()  # each calling thread has a pool of its own
        before = set(os.listdir("/proc/self/task"))
        distance(*inputs)
        return set(os.listdir("/proc/self/task")) - before

    distance(*inputs)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(started_by_a_call).result() == set()


def test_calls_from_several_threads(inputs):
    a, b = inputs
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: distance(a + n, b), range(16)))
    for n, result in enumerate(results):
        torch.testing.assert_close(result, torch.cdist(a + n, b, p=1))


def test_an_operators_kernel_can_be_saved_for_another_process(inputs, tmp_path):
    operator = tuner.pytorch.op(l1_distance)
    operator(*inputs)
    operator.kernels[0].save(path := tmp_path / "distance.so")
    script = (
        "import sys; sys.modules['torch'] = None; import numpy as np, tuner;"
        "a, b = np.ones((300, 64), 'float32'), np.zeros((200, 64), 'float32');"
        "assert (tuner.load(sys.argv[1])(a, b)[0] == 64).all()"
    )
    subprocess.run(
        [sys.executable, "-c", script, path], check=True, cwd=Path(tuner.__path__[0]).parent
    )
