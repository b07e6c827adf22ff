"""Our tuner against TVM's MetaSchedule, on the same backward kernels.

Each side's search is kept in the folder and never repeated: delete its files to run it again.
The two winners are then checked against each other and timed in turns.
"""

import json
import logging
import os
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from held_out import argument_parser, backward_kernel
from tvm import te

import tuner
from schedules import Machine
from schedules.resources import available_cores
from tuner.cli.bench import sample_inputs
from tuner.workers import timing

MACHINE = Machine.of("llvm")


def wall_time(note: Path, search: Callable[[], object]) -> float:
    if not note.exists():
        start = time.monotonic()
        search()
        note.write_text(json.dumps(time.monotonic() - start))
    return float(json.loads(note.read_text()))


def tune_ours(name: str, folder: Path, trials: int) -> tuple[float, Any]:
    inputs, outputs = backward_kernel(name)
    log = folder / f"{name}.ours.jsonl"

    def search() -> None:
        log.unlink(missing_ok=True)
        tuner.tune(inputs, outputs, trials=trials, log=log)

    seconds = wall_time(folder / f"{name}.ours.seconds", search)
    return seconds, tuner.compile(inputs, outputs, log=log).function


def tune_theirs(name: str, folder: Path, trials: int) -> tuple[float, Any]:
    from tvm.s_tir import meta_schedule as ms

    inputs, outputs = backward_kernel(name)
    function, target = te.create_prim_func(inputs + outputs), tvm.target.Target(MACHINE.target)
    work = folder / f"{name}.theirs"

    def search() -> None:
        shutil.rmtree(work, ignore_errors=True)
        builder = ms.builder.LocalBuilder(max_workers=MACHINE.cores, timeout_sec=90)
        ms.tune_tir(function, target, str(work), trials, builder=builder, seed=0)

    logging.disable(logging.INFO)
    seconds = wall_time(folder / f"{name}.theirs.seconds", search)
    schedule = ms.tir_integration.compile_tir(
        ms.database.JSONDatabase(work_dir=str(work)), function, target
    )
    if schedule is None:
        raise SystemExit(f"{work} has no valid schedule of today's {name}")
    return seconds, tvm.tirx.build(schedule.mod, target)["main"]


def race(name: str, functions: list[Any]) -> list[float]:
    inputs, (output,) = backward_kernel(name)
    arrays = [tvm.runtime.tensor(array) for array in sample_inputs(inputs, [output])]
    results = [
        tvm.runtime.empty(list(map(int, output.shape)), str(output.dtype)) for _ in functions
    ]
    runs = [partial(f, *arrays, result) for f, result in zip(functions, results, strict=True)]
    rows = timing.time_in_turns(list(map(timing.wall_clock, runs)), seconds=2)
    ours, theirs = (result.numpy() for result in results)
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
    return [statistics.median(row) for row in rows]


def main() -> None:
    parser = argument_parser(__doc__, "metaschedule")
    parser.add_argument("--our-trials", type=int, default=64)
    parser.add_argument("--their-trials", type=int, default=256)
    parser.add_argument(
        "--theirs-only", action="store_true", help="run MetaSchedule's searches and stop"
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    # MetaSchedule's kernels run in TVM's pool, which would take half the cores.
    os.environ |= {"TVM_NUM_THREADS": str(available_cores()), "TVM_BIND_THREADS": "0"}

    print("| Kernel | Ours (ms) | MetaSchedule (ms) | Speed-up | Search (s) | Its (s) | Ratio |")
    print("|---|---|---|---|---|---|---|")
    speedups, savings = [], []
    for name in args.names:
        their_wall, theirs = tune_theirs(name, args.folder, args.their_trials)
        if args.theirs_only:
            continue
        our_wall, ours = tune_ours(name, args.folder, args.our_trials)
        our_time, their_time = race(name, [ours, theirs])
        speedups.append(their_time / our_time)
        savings.append(their_wall / our_wall)
        print(
            f"| `{name}` | {1e3 * our_time:.3g} | {1e3 * their_time:.3g} | {speedups[-1]:.2f}x "
            f"| {our_wall:.0f} | {their_wall:.0f} | {savings[-1]:.1f}x |",
            flush=True,
        )
    if speedups:
        speedup, saving = map(statistics.geometric_mean, (speedups, savings))
        print(f"| Geometric mean | | | {speedup:.2f}x | | | {saving:.1f}x |")


if __name__ == "__main__":
    main()
