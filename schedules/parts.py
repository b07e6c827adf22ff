"""Builds a program as several modules, which LLVM works on while Python prepares the next.

Each distinct task is one function, however often it runs. The module of the entry point holds
the last few of those, and imports the modules that hold the others.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tvm
import tvm_ffi

from schedules.backend import OpaqueTask, backend_for
from schedules.code.function import FunctionBuilder
from schedules.code.statements import Call, Statement, assignments_in
from schedules.plan import Plan
from schedules.resources import available_cores
from schedules.task import Config, Task

_ENOUGH_FOR_A_MODULE = 60  # assignments, whose compiling outweighs a module's fixed cost


def build_in_parts(plan: Plan, config_of: Callable[[Task], Config]) -> Any:
    """A runtime module with "main". It runs only once it is linked to its imports."""
    with ThreadPoolExecutor(available_cores()) as threads:
        parts = _Parts(plan, config_of, threads)
        return parts.finish(plan.function(plan.lower_with(parts.call)))


class _Parts:
    def __init__(
        self, plan: Plan, config_of: Callable[[Task], Config], threads: ThreadPoolExecutor
    ) -> None:
        self._plan, self._config_of, self._threads = plan, config_of, threads
        self._backend = backend_for(plan.machine)
        self._sizes = list(plan.program.sizes.values())
        self._symbols: dict[str, str] = {}  # by task key
        self._waiting: dict[str, Any] = {}  # functions that are in no module yet
        self._assignments = 0
        self._modules: list[Future[Any]] = []

    def call(self, task: Task) -> Statement:
        if not self._backend.part or isinstance(task, OpaqueTask) or self._plan.tasks == [task]:
            return task.lower(self._config_of(task))
        tensors = task.inputs + task.outputs
        if task.key not in self._symbols:
            if self._assignments >= _ENOUGH_FOR_A_MODULE:
                self._modules.append(self._threads.submit(self._flushed()))
            body = task.lower(self._config_of(task))
            function = self._backend.part(tensors, self._sizes, [body]).schedule().mod["main"]
            # Named after its code, so that libraries in one process can never mix theirs up.
            symbol = f"part_{tvm_ffi.structural_hash(function, map_free_vars=True) % 2**64:016x}"
            if symbol not in self._symbols.values():
                self._waiting[symbol] = function.with_attr("global_symbol", symbol)
                self._assignments += assignments_in(body)
            self._symbols[task.key] = symbol
        return Call(self._symbols[task.key], tensors, self._sizes)

    def _flushed(self) -> Callable[[], Any]:
        functions, self._waiting, self._assignments = self._waiting, {}, 0
        return self._backend.compiler(tvm.IRModule(functions), self._plan.machine)

    def finish(self, entry: FunctionBuilder) -> Any:
        self._waiting["main"] = entry.schedule().mod["main"]
        module = self._flushed()()
        for part in self._modules:
            module.import_module(part.result())
        return module
