"""What checking indices adds to the training steps that read by data."""

import statistics
from dataclasses import replace
from functools import partial

import cases
import reference

from schedules import Machine, Program
from tuner.building.compiler import kernel_for
from tuner.log.history import Choice
from tuner.workers import timing


def main() -> None:
    for case in cases.select(
        ["embedding", "cross_entropy", "grid_sample"], False, "cpu", "cpu", "kernel"
    ):
        program, (inputs, head) = Program.from_te(*case.step()), reference.draw(case)
        arrays = [tensor.numpy() for tensor in (*inputs, head)]
        programs = program, replace(program, raises=False)
        kernels = [kernel_for(each, Machine.of("llvm"), Choice()) for each in programs]
        rows = timing.time_in_turns([timing.wall_clock(partial(k, *arrays)) for k in kernels], 6)
        ratio = statistics.median(a / b for a, b in zip(*rows, strict=True))
        print(f"{case.name}: {len(program.checks)} checks add {ratio - 1:.1%}")


if __name__ == "__main__":
    main()
