"""Runs jobs in other processes, which may crash or hang."""

import faulthandler
import multiprocessing
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from cases import BUILD

A, T = TypeVar("A"), TypeVar("T")

for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(name, None)
os.environ |= {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_COMPILATION_CACHE_DIR": str(BUILD / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    # Importing TVM asks PyTorch for a GPU. Asked in the usual way, CUDA could not be forked.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the processes already fill the cores
}
# The imports take longer than most jobs do on a GPU. None of them starts a thread or a device.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._inductor.compile_fx", "tvm.topi", "xgboost"])


def in_own_process(
    job: Callable[[A], T], items: Sequence[A], timeout: float
) -> Iterator[tuple[A, T | str]]:
    """Each item's result, or why it has none. One process serves them all, unless it dies."""
    waiting = list(items)
    while waiting:
        with ProcessPoolExecutor(1, _CONTEXT) as process:
            while waiting:
                item = waiting.pop(0)
                future = process.submit(_within, timeout, job, item)
                error = future.exception()
                if isinstance(error, BrokenProcessPool):
                    yield item, f"crashed, or took over {timeout:g} s"
                    break
                yield item, repr(error)[:200] if error else future.result()


def side_by_side(
    job: Callable[[A], T], items: Sequence[A], count: int, timeout: float
) -> Iterator[tuple[A, T | str]]:
    """As `in_own_process`, with a process for each item and `count` of them at once."""
    done: queue.SimpleQueue[tuple[A, T | str]] = queue.SimpleQueue()
    with ThreadPoolExecutor(count) as threads:
        for item in items:
            threads.submit(lambda item: done.put(*in_own_process(job, [item], timeout)), item)
        yield from (done.get() for _ in items)


def _within(seconds: float, job: Callable[[A], T], item: A) -> T:
    faulthandler.dump_traceback_later(seconds, exit=True)  # stops native code too
    try:
        return job(item)
    finally:
        faulthandler.cancel_dump_traceback_later()
