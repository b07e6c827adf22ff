"""The ways into a compiled CUDA module, and launching it with scratch from the caller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from schedules.cuda.scratch import BYTES_SUFFIX, TWIN_SUFFIX

Launch = Callable[..., Any]


class Entries(NamedTuple):
    main: Launch
    twin: tuple[Launch, Launch] | None  # what gives the size of the scratch, and what takes it
    only_pooled: bool  # a kernel that 0.1.0 saved has no twin, even if it needs scratch

    @classmethod
    def of(cls, module: Any, symbol: str, library: bytes | None) -> Entries:
        if module.implements_function(symbol + TWIN_SUFFIX):
            twin = module[symbol + BYTES_SUFFIX], module[symbol + TWIN_SUFFIX]
            return cls(module[symbol], twin, False)
        return cls(module[symbol], None, b"TVMBackendAllocWorkspace" in (library or b""))

    def with_scratch(
        self, allocator: Callable[[int], Callable[[], Any]], wait: Callable[[], object]
    ) -> Launch:
        """For arguments of one set of shapes. `allocator(size)` is what makes each call's scratch.

        The scratch is dropped once the kernels are queued, so it must be ordered by the stream.
        """
        if self.only_pooled:  # the next call may take the same scratch, on another stream
            return lambda *args: (self.main(*args), wait())
        if self.twin is None:
            return self.main
        (size_for, twin), allocate = self.twin, None

        def launch(*args: Any) -> None:
            nonlocal allocate
            allocate = allocate or allocator(size_for(*args))
            twin(*args, allocate())

        return launch
