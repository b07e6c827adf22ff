"""Gives a CPU kernel our threads and our scratch."""

from collections.abc import Callable
from typing import Any

from tuner.host import scratch, threads
from tuner.host.linking import linked
from tuner.host.loading import ALLOCATE, FREE, LAUNCH, Hooks, uses

Launcher = Callable[[], int]
"""Gives the address of a TVMBackendParallelLaunch that is ready for use."""


def own_threads() -> int:
    threads.start()
    return threads.launcher()


def hooks_for(source: str, launcher: Launcher = own_threads) -> Hooks:
    """Only those that the LLVM IR `source` needs, so a small kernel starts nothing."""
    hooks = {LAUNCH: launcher()} if uses(source, LAUNCH) else {}
    if uses(source, ALLOCATE):
        hooks[ALLOCATE], hooks[FREE] = scratch.allocator()
    return hooks


def hooked(module: Any, source: str, launcher: Launcher = own_threads) -> Any:
    """`module`, or a linked copy with hooks. That holds addresses, so it must not be saved."""
    hooks = hooks_for(source, launcher)
    return linked(source, hooks) if hooks or module.imports else module
