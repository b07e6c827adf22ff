"""What a worker does: build a candidate, run it on poisoned outputs, time it, check it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi

from adjoint.ir.evaluate import Array
from schedules import Machine, Plan, build
from schedules.task import Task
from tuner import affinity, cache, graphs, hardware, locks, timing
from tuner.arrays import NUMPY
from tuner.compiler import kernel_for, plan_for
from tuner.history import Choice
from tuner.messages import Describe, Hardware, Job, Phase, Race, Reply, Request, Trial
from tuner.records import Config, Failure, canonical
from tuner.reference import Case, Reference
from tuner.signature import Signature, value_of


class Launch:
    """A compiled module with its arguments in place on the device."""

    def __init__(
        self, module: Any, inputs: Sequence[Array], outputs: Sequence[Array], scalars: Sequence[int]
    ) -> None:
        self._module, self._outputs = module, outputs
        self._on_gpu = bool(module.imports)
        arrays = [*inputs, *outputs]
        if self._on_gpu:
            tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays]
        else:
            tensors = [NUMPY.argument(a) if a.size else tvm.runtime.tensor(a) for a in arrays]
        self._results, self._args = tensors[len(inputs) :], [*tensors, *scalars]
        self.run = functools.partial(module["main"], *self._args)

    def sample(self, number: int) -> float:
        if not self._on_gpu:
            affinity.spread_workers()
            return timing.wall_clock(self.run)(number)
        # In training, a kernel's operands have left the L2 cache since it last ran.
        gpu = tvm.cuda()
        timer = self._module.time_evaluator(
            "main", gpu, 1, min(number, 8), cache_flush_bytes=gpu.l2_cache_size_bytes
        )
        return max(float(timer(*self._args).mean), 1e-9)

    def results(self) -> Sequence[Array]:
        if self._on_gpu:
            for output, result in zip(self._outputs, self._results, strict=True):
                output[...] = result.numpy()
        return self._outputs


class Bench:
    """Serves one job. `announce` tells the parent how long each phase may take."""

    def __init__(self, job: Job, announce: Callable[[Phase], None]) -> None:
        self._job, self._announce = job, announce
        self._machine = Machine.of(job.target)
        hardware.Requirements.of(self._machine).check()
        hardware.use_all_cores()
        affinity.spread_workers()
        self._program = graphs.restore(job.graph)
        sizes = dict(zip(self._program.sizes, job.sizes, strict=True))
        self._scalars = [value_of(s, sizes) for s in Signature.of(self._program).scalars]
        self._plans: dict[bytes, Plan] = {}
        self._defaults: dict[str, Any] = {}
        self._wholes: dict[bytes, Any] = {}

    def serve(self, request: Request) -> Reply:
        match request:
            case Describe():
                device = str(hardware.device_name(self._machine))
                return Reply(hardware=Hardware(self._machine.target, device, cache.GENERATOR))
            case Race():
                return self._race(request)
            case Trial(kernel=None):
                return self._try_whole(request)
        return self._try_kernel(request)

    @contextlib.contextmanager
    def _working(self, phase: str, seconds: float) -> Iterator[None]:
        """On a CPU target, other work on the machine would disturb a timing."""
        self._announce(Phase("wait", None))
        shares_device = self._machine.kind == "cpu" or phase == "reference"
        with (
            locks.hold(self._machine.kind, alone=False)
            if shares_device
            else contextlib.nullcontext()
        ):
            self._announce(Phase(phase, seconds))
            yield

    @contextlib.contextmanager
    def _timing(self, seconds: float) -> Iterator[None]:
        self._announce(Phase("wait", None))
        with locks.hold(self._machine.kind, alone=True):
            self._announce(Phase("run", seconds))
            yield

    def _plan(self, fusion: Config | None) -> Plan:
        if (key := canonical(fusion)) not in self._plans:
            plan = plan_for(self._program, self._machine, self._job.sizes, fusion)
            self._plans[key] = self._plans[canonical(plan.fusion)] = plan
        return self._plans[key]

    def _run_default(
        self, plan: Plan, task: Task, inputs: list[Array], outputs: list[Array]
    ) -> None:
        self._announce(Phase("reference", 10 * self._job.timeout))
        if task.key not in self._defaults:
            self._defaults[task.key] = build(
                plan.schedule_task(task, task.default()), self._machine
            )
        launch = Launch(self._defaults[task.key], inputs, outputs, self._job.sizes)
        launch.run()
        launch.results()

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(self._job, self._program, self._plan(None), self._run_default)

    def _try_kernel(self, trial: Trial) -> Reply:
        with self._working("reference", 10 * self._job.timeout):
            reference = self._reference
            self._announce(Phase("build", self._job.timeout))
            plan = self._plan(trial.choice.fusion)
            task = next(task for task in plan.tasks if task.key == trial.kernel)
            case = reference.case(plan, task)
        with self._working("build", self._job.timeout):
            config = trial.choice.configs[task.key]
            schedule = plan.schedule_task(task, config)
            code = f"{tvm_ffi.structural_hash(schedule.mod) % 2**64:016x}"
            if code in trial.known_code:
                return Reply(code=code)
            module = self._defaults.get(task.key) if config == task.default() else None
            module = build(schedule, self._machine) if module is None else module
            module["main"]  # machine code is made on first use
        return self._measure(module, case, self._job.sizes, trial.best, code)

    def _whole(self, choice: Choice) -> Any:
        if (key := canonical(choice)) not in self._wholes:
            self._announce(Phase("build", self._job.timeout * max(len(choice.configs), 1)))
            self._wholes[key] = kernel_for(self._program, self._machine, choice).code.module
            self._wholes[key]["main"]
        return self._wholes[key]

    def _try_whole(self, trial: Trial) -> Reply:
        with self._working("reference", 10 * self._job.timeout):
            case = self._reference.whole
        with self._working("build", self._job.timeout):
            module = self._whole(trial.choice)
        return self._measure(module, case, self._scalars, trial.best, None)

    def _measure(
        self, module: Any, case: Case, scalars: Sequence[int], best: float | None, code: str | None
    ) -> Reply:
        limit = self._job.timeout if code is None or best is None else 3 + 50 * best
        with self._timing(min(limit, self._job.timeout)):
            launch = Launch(module, case.inputs, [e.poison() for e in case.outputs], scalars)
            first = launch.sample(1)
            self._announce(Phase("run", 5 + 50 * first))
            times = timing.time_against(launch.sample, first, best)
            results = launch.results()
        with self._working("check", self._job.timeout):
            for position, (expected, actual) in enumerate(zip(case.outputs, results, strict=True)):
                if problem := expected.mismatch(actual):
                    return Reply(
                        failure=Failure("wrong", f"output {position}: {problem}"), phase="check"
                    )
        return Reply([_rounded(times)], code)

    def _race(self, race: Race) -> Reply:
        with self._working("reference", 10 * self._job.timeout):
            case = self._reference.whole
            modules = [self._whole(choice) for choice in race.choices]
        with self._timing(race.seconds + 10 * self._job.timeout):
            outputs = [expected.poison() for expected in case.outputs]
            launches = [Launch(module, case.inputs, outputs, self._scalars) for module in modules]
            rows = timing.time_in_turns([launch.sample for launch in launches], race.seconds)
        return Reply([_rounded(row) for row in rows])


def _rounded(times: Sequence[float]) -> list[float]:
    return [float(f"{seconds:.4g}") for seconds in times]
