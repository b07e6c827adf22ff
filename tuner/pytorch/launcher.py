"""Runs a CPU kernel's parallel loops on PyTorch's threads.

Idle threads spin, in our pool and in PyTorch's alike, so with two pools each starves the other.
This launcher hands the tasks to `torch_parallel_for` of PyTorch's stable C API.
"""

import functools

from tvm.script.ir_builder import tirx as T

from tuner.host import jobs, native
from tuner.host.native import Value
from tuner.host.private_torch import c_function
from tuner.runtime.kernel import Kernel


def on_pytorch_threads(kernel: Kernel) -> Kernel:
    return Kernel(kernel.signature, kernel.code._replace(launcher=_launcher), kernel.origins)


@functools.cache
def _launcher() -> int:
    callback = native.address_of(_run_tasks, "int64", "int64", "int64")

    def launch(loop: Value, closure: Value, _: Value) -> None:
        threads = native.on_stack([0], "int32")
        native.call_at(c_function("torch_get_num_threads"), threads.address)
        job = native.on_stack([loop, closure, threads[0], 0])
        tasks = 0, job[jobs.TASKS], 1
        status = native.call_at(c_function("torch_parallel_for"), *tasks, callback, job.address)
        native.fail_unless((status == 0).asobject() & (job[jobs.FAILED] == 0))

    return native.address_of(launch, "int64", "int64", "int32")


def _run_tasks(begin: Value, end: Value, address: Value) -> None:
    job = native.words_at(address)
    with T.serial(begin, end) as task:
        jobs.run_task(job, task)
