"""A parallel loop of generated code, as any pool of threads runs it."""

from tuner.host import native
from tuner.host.native import Value

LOOP, CLOSURE, TASKS, FAILED = range(4)
"""The words of a job."""


def run_task(job: native.Words, task: Value) -> None:
    # A TVMParallelGroupEnv: the pointer to a barrier, which no kernel uses, and then the count.
    group = native.on_stack([0, 0, job[TASKS], 0], "int32")
    with native.when(native.call_at(job[LOOP], task, group.address, job[CLOSURE]) != 0):
        job[FAILED] = 1
