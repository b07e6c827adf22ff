"""What a worker does: build a candidate, run it on poisoned outputs, time it, check it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi

from schedules import Machine, Plan, build
from schedules.task import Task
from tuner.building import cache
from tuner.building.compiler import binary_for, kernel_for
from tuner.building.plans import plan_for
from tuner.checking.place import Place, Placed
from tuner.checking.reference import Case, Reference
from tuner.host import threads
from tuner.host.hooks import hooked
from tuner.log import program_text
from tuner.log.history import Choice
from tuner.log.records import Config, Failure, canonical
from tuner.runtime import hardware
from tuner.runtime.arrays import NUMPY
from tuner.runtime.binary import Binary, is_for_gpu, source_of
from tuner.runtime.signature import Signature, value_of
from tuner.workers import locks, timing
from tuner.workers.messages import (
    Build,
    Describe,
    Hardware,
    Job,
    Phase,
    Race,
    Reply,
    Request,
    Trial,
)


class BoundCall:
    """A compiled module with its arguments."""

    def __init__(
        self, module: Any, place: Place, arrays: Sequence[Placed], scalars: Sequence[int]
    ) -> None:
        self._module, self._gpu = module, place.gpu
        if not self._gpu:
            arrays = [NUMPY.argument(a) if a.size else tvm.runtime.tensor(a) for a in arrays]
        self._args = [*arrays, *scalars]
        self.run = functools.partial(module["main"], *self._args)

    def sample(self, number: int) -> float:
        if not (gpu := self._gpu):
            threads.spread_workers()
            return timing.wall_clock(self.run)(number)
        # In training, a kernel's operands have left the L2 cache since it last ran.
        timer = self._module.time_evaluator(
            "main", gpu, 1, min(number, 4), cache_flush_bytes=gpu.l2_cache_size_bytes
        )
        return max(float(timer(*self._args).mean), 1e-9)


class Bench:
    """Serves one job. `announce` tells the parent how long each phase may take."""

    def __init__(self, job: Job, announce: Callable[[Phase], None]) -> None:
        self._job, self._announce = job, announce
        self._machine = machine = Machine.of(job.target)
        self._place, self._gpu = Place(machine), machine.gpu if machine.kind == "cuda" else None
        hardware.Requirements.of(machine).check(machine.gpu)
        # Random inputs may steer a read out of range. It then gives zero, in every candidate.
        self._program = replace(program_text.restore(job.graph), raises=False)
        sizes = dict(zip(self._program.sizes, job.sizes, strict=True))
        self._scalars = [value_of(s, sizes) for s in Signature.of(self._program).scalars]
        self._plans: dict[bytes, Plan] = {}
        self._defaults: dict[str, Any] = {}
        self._wholes: dict[bytes, Any] = {}
        self._reference: Reference | None = None

    def serve(self, request: Request) -> Reply:
        match request:
            case Describe():
                device = str(hardware.device_name(self._machine))
                return Reply(hardware=Hardware(self._machine.target, device, cache.GENERATOR))
            case Build(trial):
                return self._build_for_another(trial)
            case Race():
                return self._race(request)
            case Trial(kernel=None):
                return self._try_whole(request)
        return self._try_kernel(request)

    @contextlib.contextmanager
    def _using(self, phase: str, seconds: float, alone: bool = False) -> Iterator[None]:
        """Work on the device, which would disturb another worker's timing."""
        self._announce(Phase("wait", None))
        with locks.hold(self._gpu, alone=alone):
            self._announce(Phase(phase, seconds))
            yield

    def _on_host(self, phase: str, seconds: float) -> contextlib.AbstractContextManager[None]:
        if self._gpu is None:
            return self._using(phase, seconds)
        self._announce(Phase(phase, seconds))
        return contextlib.nullcontext()

    def _plan(self, fusion: Config | None) -> Plan:
        if (key := canonical(fusion)) not in self._plans:
            plan = plan_for(self._program, self._machine, self._job.sizes, fusion)
            self._plans[key] = self._plans[canonical(plan.fusion)] = plan
        return self._plans[key]

    def _task(self, trial: Trial) -> tuple[Plan, Task]:
        plan = self._plan(trial.choice.fusion)
        return plan, next(task for task in plan.tasks if task.key == trial.kernel)

    def _ready(self, module: Any) -> Any:
        """As a `Kernel` would run it, with the machine code that is made on first use."""
        module = module if is_for_gpu(module) else hooked(module, source_of(module))
        module["main"]
        return module

    def _default(self, plan: Plan, task: Task) -> Any:
        """It is also kept on disk, for the worker that replaces this one."""
        if task.key not in self._defaults:
            self._announce(Phase("reference", 10 * self._job.timeout))
            key = cache.key_of(self._program.key, task.key, self._machine.target, self._job.sizes)
            if entry := cache.fetch(key):
                module = entry[0].load()
            else:
                module = build(plan.schedule_task(task, task.default()), self._machine)
                cache.store(key, Binary.of(module), [])
            self._defaults[task.key] = self._ready(module)
        return self._defaults[task.key]

    def _run_default(
        self, plan: Plan, task: Task, inputs: list[Placed], outputs: list[Placed]
    ) -> None:
        self._announce(Phase("reference", 10 * self._job.timeout))
        BoundCall(self._default(plan, task), self._place, inputs + outputs, self._job.sizes).run()

    @contextlib.contextmanager
    def _evaluating(self, plan: Plan, tasks: Sequence[Task]) -> Iterator[None]:
        """Builds the defaults of `tasks` first, so that a GPU is not held meanwhile."""
        with self._on_host("reference", 10 * self._job.timeout):
            for task in tasks:
                self._default(plan, task)
        with self._using("reference", 10 * self._job.timeout):
            yield

    def _referee(self) -> Reference:
        if self._reference is None:
            with self._on_host("reference", 10 * self._job.timeout):
                plan = self._plan(None)
            with self._evaluating(plan, plan.tasks):
                data = self._job.sizes, self._job.seed, self._job.examples or ()
                self._reference = Reference(plan, self._run_default, *data)
        return self._reference

    def _case(self, trial: Trial) -> Case:
        reference = self._referee()
        with self._on_host("build", self._job.timeout):
            plan, task = self._task(trial)
        if reference.knows(task):
            return reference.case(plan, task)
        with self._evaluating(plan, plan.tasks[: plan.tasks.index(task) + 1]):
            return reference.case(plan, task)

    def _build_kernel(self, trial: Trial) -> tuple[str, Any]:
        """A hash of the code, and the module unless that hash is known."""
        plan, task = self._task(trial)
        config = trial.choice.configs[task.key]
        schedule = plan.schedule_task(task, config)
        code = f"{tvm_ffi.structural_hash(schedule.mod) % 2**64:016x}"
        if code in trial.known_code:
            return code, None
        return code, build(schedule, self._machine)

    def _building(self, choice: Choice) -> contextlib.AbstractContextManager[None]:
        return self._on_host("build", self._job.timeout * max(len(choice.configs), 1))

    def _build_for_another(self, trial: Trial) -> Reply:
        with self._building(trial.choice):
            if trial.kernel is None:
                return Reply(binary=binary_for(self._program, self._machine, trial.choice)[0])
            code, module = self._build_kernel(trial)
            return Reply(code=code, binary=None if module is None else Binary.of(module))

    def _try_kernel(self, trial: Trial) -> Reply:
        case, built = self._case(trial), trial.built
        with self._building(trial.choice):
            if built and built.binary:
                code, module = built.code, built.binary.load()
            else:
                code, module = self._build_kernel(trial)
            if module is None:
                return Reply(code=code)
            module = self._ready(module)
        return self._measure(module, case, self._job.sizes, trial.best, code)

    def _whole(self, choice: Choice, built: Reply | None = None) -> Any:
        if (key := canonical(choice)) not in self._wholes:
            with self._building(choice):
                if built and built.binary:
                    module = built.binary.load()
                else:
                    module = kernel_for(self._program, self._machine, choice).code.module
                self._wholes[key] = self._ready(module)
        return self._wholes[key]

    def _try_whole(self, trial: Trial) -> Reply:
        case, module = self._referee().whole, self._whole(trial.choice, trial.built)
        return self._measure(module, case, self._scalars, trial.best, None)

    def _measure(
        self, module: Any, case: Case, scalars: Sequence[int], best: float | None, code: str | None
    ) -> Reply:
        limit = self._job.timeout if code is None or best is None else 3 + 50 * best
        with self._using("check", self._job.timeout, alone=True):
            outputs = [expected.poison() for expected in case.outputs]
            self._announce(Phase("run", min(limit, self._job.timeout)))
            launch = BoundCall(module, self._place, case.inputs + outputs, scalars)
            first = launch.sample(1)
            self._announce(Phase("run", 5 + 50 * first))
            times = timing.time_against(launch.sample, first, best)
            self._announce(Phase("check", self._job.timeout))
            for position, (expected, actual) in enumerate(zip(case.outputs, outputs, strict=True)):
                if problem := expected.mismatch(actual):
                    failure = Failure("wrong", f"output {position}: {problem}")
                    return Reply(failure=failure, phase="check")
        return Reply([_rounded(times)], code)

    def _race(self, race: Race) -> Reply:
        case, modules = self._referee().whole, [self._whole(choice) for choice in race.choices]
        with self._using("run", race.seconds + 10 * self._job.timeout, alone=True):
            arrays = case.inputs + [expected.poison() for expected in case.outputs]
            launches = [BoundCall(module, self._place, arrays, self._scalars) for module in modules]
            rows = timing.time_in_turns([launch.sample for launch in launches], race.seconds)
        return Reply([_rounded(row) for row in rows])


def _rounded(times: Sequence[float]) -> list[float]:
    return [float(f"{seconds:.4g}") for seconds in times]
