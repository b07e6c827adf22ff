"""The ways into a compiled CUDA module, which schedules/cuda/emit/twins.py describes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from schedules.cuda.emit.twins import SCRATCH_BYTES, WITH_REPORT, WITH_SCRATCH
from tuner.host import strays

Launch = Callable[..., Any]


class Entries(NamedTuple):
    module: Any
    symbol: str
    checks: tuple[str, ...]
    library: bytes | None  # the file that the module was loaded from

    def pooled(self) -> Launch:
        """Takes its scratch from TVM's pool."""
        report = self._report()
        function = self.module[self.symbol + WITH_REPORT * bool(report)]

        def launch(*args: Any) -> None:
            strays.raise_pending()
            function(*args, *report)

        return launch

    def with_scratch(
        self, allocator: Callable[[int], Callable[[], Any]], wait: Callable[[], object]
    ) -> Launch:
        """For arguments of one set of shapes. `allocator(size)` is what makes each call's scratch.

        The scratch is dropped once the kernels are queued, so it must be ordered by the stream.
        """
        if not self._has(WITH_SCRATCH):
            pooled = self.pooled()
            # A file from 0.1.0 has only the pool, whose blocks another stream may be given next.
            shares = b"TVMBackendAllocWorkspace" in (self.library or b"")
            return (lambda *args: (pooled(*args), wait())) if shares else pooled
        size_for, twin = (self.module[self.symbol + s] for s in (SCRATCH_BYTES, WITH_SCRATCH))
        allocate, report = None, self._report()

        def launch(*args: Any) -> None:
            nonlocal allocate
            strays.raise_pending()
            allocate = allocate or allocator(size_for(*args))
            twin(*args, allocate(), *report)

        return launch

    def _has(self, suffix: str) -> bool:
        return bool(self.module.implements_function(self.symbol + suffix))

    def _report(self) -> tuple[int, ...]:
        return strays.report_arguments(self.checks) if self._has(WITH_REPORT) else ()
