"""Times kernels as a user calls them, on inputs that suit the program."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from schedules import Machine, Program
from tuner.building.compiler import compile, kernel_for, sizes_of
from tuner.checking.inputs import draw_inputs
from tuner.checking.place import Place, Placed
from tuner.log.history import Choice
from tuner.log.logfile import Logs
from tuner.runtime.kernel import Kernel
from tuner.workers import timing


def sample_inputs(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    target: Any = "llvm",
    sizes: Mapping[str, int] | None = None,
) -> list[Placed]:
    program, machine = replace(Program.from_te(inputs, outputs), raises=False), Machine.of(target)
    values = dict(zip(program.sizes.values(), sizes_of(program, sizes or {}), strict=True))
    kernel = kernel_for(program, machine, Choice(tuple(values.values())))
    return draw_inputs(
        Place(machine),
        program.inputs,
        program.stages,
        values,
        0,
        lambda arrays: kernel(*arrays, sizes=sizes),
    )


def time_calls(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    target: Any,
    sizes: Mapping[str, int],
    log: Logs | None,
    seconds: float,
) -> dict[str, list[float]]:
    """Wall times of the default kernel and of the log's. On a CPU they include allocation."""
    kernels = {"default": compile(inputs, outputs, target, sizes=sizes)}
    if log:
        kernels["tuned"] = compile(inputs, outputs, target, sizes=sizes, log=log)
    arrays = sample_inputs(inputs, outputs, target, sizes)
    gpu = Place(Machine.of(target)).gpu
    # TVM's arrays come straight from cudaMalloc, which takes longer than most kernels.
    out = kernels["default"](*arrays, sizes=sizes) if gpu else None

    def call(kernel: Kernel) -> None:
        kernel(*arrays, out=out, sizes=sizes)
        if gpu:
            gpu.sync()

    samplers = [timing.wall_clock(functools.partial(call, kernel)) for kernel in kernels.values()]
    return dict(zip(kernels, timing.time_in_turns(samplers, seconds), strict=True))
