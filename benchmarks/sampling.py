"""Measures many configs of each kernel of a program on a CPU, several times faster than `tune`.

It runs in one process, builds a kernel's configs together, and times them in turns.
"""

import datetime
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from generated import Graph

from adjoint.ir.evaluate import shape_at
from adjoint.ir.expr import Tensor, numpy_dtype
from schedules import Machine, Plan, Program
from schedules.backend import backend_for
from schedules.resources import available_cores
from schedules.task import Config, Task
from tuner import buffers
from tuner.checking.inputs import draw_inputs
from tuner.checking.place import Place
from tuner.host.hooks import hooked
from tuner.log import logfile, program_text
from tuner.log.records import FORMAT, Failure, KernelRecord, ProgramRecord, canonical, versions
from tuner.runtime import hardware
from tuner.runtime.binary import source_of
from tuner.runtime.signature import Signature
from tuner.workers import timing
from tuner.workers.bench import BoundCall

_TURNS, _SAMPLE_SECONDS = 6, 0.001
_HOPELESS = 3  # times the best, from which one turn is enough
_TOLERANCE = 0.02  # of the default's result as a whole, which rounding to bfloat16 keeps to


def varied(task: Task, count: int, rng: random.Random) -> list[Config]:
    """The default, its rivals, and configs that are some steps from those and look plausible."""
    parents, limit = [task.default(), *task.rivals()], 2 * task.estimate(task.default())
    found = {canonical(config): config for config in parents[: 1 + count // 3]}
    for turn in range(20 * count):
        config = task.sample(rng) if turn % 5 == 4 else rng.choice([*parents, parents[0]])
        for _ in range(rng.randint(1, 2 + len(config["nests"]))):
            config = min((task.mutate(config, rng) for _ in range(2)), key=task.predicted)
        if task.estimate(config) < limit:
            found[canonical(config)] = config
        if len(found) >= count:
            break
    return list(found.values())


def measure(graph: Graph, log: Path, configs_for: Callable[[Task, float], Sequence[Config]]) -> int:
    """`configs_for` gets each kernel and its share of the time. Gives the trials logged."""
    machine, program = Machine.of("llvm"), replace(Program.from_te(*graph), raises=False)
    plan, place, count = Plan(program, machine), Place(machine), 0
    drawn = draw_inputs(place, program.inputs, program.stages, {}, 0, lambda _: [])
    values = dict(zip(program.inputs, drawn, strict=True))
    common = {"format": FORMAT, "program": program.key}
    described = {"name": str(program.output_names[0]), "signature": str(Signature.of(program))}
    logfile.append(log, ProgramRecord(**common, **described, graph=program_text.dump(*graph)))
    common |= {"target": machine.target, "device": hardware.device_name(machine), "sizes": ()}
    common |= {"versions": versions(), "fusion": plan.fusion}
    common["date"] = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    total = sum(task.predicted(task.default()) for task in plan.tasks)
    for task in plan.tasks:
        configs = configs_for(task, task.predicted(task.default()) / total)
        outcomes = _outcomes(plan, task, configs or [task.default()], values)
        for config, outcome in zip(configs, outcomes, strict=False):
            kernel = {"kernel": task.key, "summary": task.summary, "config": config}
            logfile.append(log, KernelRecord(**common, **kernel, **outcome))
            count += 1
    return count


def _outcomes(
    plan: Plan, task: Task, configs: Sequence[Config], values: dict[Tensor, Any]
) -> list[dict[str, Any]]:
    """Also leaves the task's results in `values`. Each config must agree with the first."""
    values |= {t: buffers.empty(shape_at(t, {}), numpy_dtype(t.dtype)) for t in task.outputs}
    arrays, place = [values[t] for t in task.inputs + task.outputs], Place(plan.machine)
    for tensor in task.outputs:
        values[tensor][...] = 0
    samplers = [
        BoundCall(module, place, arrays, []).sample for module in _built(plan, task, configs)
    ]
    results = []
    for sample in samplers:
        sample(1)
        results.append([values[t].ravel()[::97].astype("f") for t in task.outputs])
    times = _seconds(samplers)
    wrong = {"failure": Failure("wrong", "it differs from the first config")}
    return [
        {"times": [float(f"{seconds:.4g}")]} if all(map(_agree, own, results[0])) else wrong
        for own, seconds in zip(results, times, strict=True)
    ]


def _seconds(samplers: Sequence[timing.Sampler]) -> list[float]:
    """Each turn starts with a run that only wakes the threads and fills the caches."""
    rows = [[min(sample(1), sample(1))] for sample in samplers]
    hopeless = _HOPELESS * min(rows)[0] + 5 * _SAMPLE_SECONDS
    for _ in range(_TURNS):
        for row, sample in zip(rows, samplers, strict=True):
            if min(row) < hopeless:
                sample(1)
                row.append(sample(int(_SAMPLE_SECONDS / row[-1]) + 1))
    return [float(np.quantile(row, 0.3)) for row in rows]


def _agree(ours: Any, theirs: Any) -> bool:
    return not np.linalg.norm(ours - theirs) > _TOLERANCE * np.linalg.norm(theirs) + 1e-3


def _built(plan: Plan, task: Task, configs: Sequence[Config]) -> list[Any]:
    def loaded(build: Callable[[], Any]) -> Any:
        (module := hooked(module := build(), source_of(module)))["main"]
        return module

    compiler = backend_for(plan.machine).compiler
    builds = (compiler(plan.schedule_task(task, config).mod, plan.machine) for config in configs)
    first = loaded(next(builds))  # alone, as it starts the threads
    with ThreadPoolExecutor(available_cores()) as threads:
        return [first, *threads.map(loaded, builds)]
