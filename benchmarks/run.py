"""Times the training step of each workload, ours against PyTorch, torch.compile and JAX.

Prints the tables, and writes them with a chart beside the saved results. A run replaces the
workloads and sides that it measures, and keeps the rest of an earlier one.
"""

import argparse
import importlib.metadata
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import bounds
import cases
import reference
import results
import sides
from cases import Case
from processes import in_own_process, side_by_side
from results import OURS, PEERS, Measurement, Results

import tuner
from schedules import Machine
from schedules.resources import available_cores
from tuner.log.records import KernelRecord
from tuner.runtime import hardware

MAX_TRIALS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="by default, all")
    for flag, suite in cases.FLAGS.items():
        add(flag, dest="suite", action="store_const", const=suite, help=f"the {suite} workloads")
    add("--dtype", choices=["float32", "float64", "bfloat16"], default="float32")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--size", choices=["cpu", "small", "large", "cuda"], help="by default, the device's")
    add("--through", choices=["kernel", "pytorch"], default="kernel", help="how ours is called")
    add("--sides", nargs="*", choices=OURS + PEERS, default=OURS + PEERS, help="what to measure")
    add("--tune", type=int, metavar="TRIALS", help="first tune each workload up to this total")
    add("--seconds", type=float, metavar="BUDGET", help="first tune for this long in all")
    add("--timeout", type=float, default=300, help="seconds for one side of one workload")
    add("--results", type=Path, metavar="JSON", help="by default, in build/benchmarks or logs/cuda")
    add("--compile-ahead", action="store_true", help="first compile every side, on all the cores")
    add("--redraw", action="store_true", help="report the saved results; measure nothing")
    args = parser.parse_args()
    try:
        size = args.size or args.device
        chosen = cases.select(args.names, args.suite, size, args.device, args.through, args.dtype)
        if not args.redraw:
            Machine.of(chosen[0].target)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    path = args.results or cases.results_path(chosen)
    if args.redraw and not path.exists():
        parser.error(f"there are no results at {path}")

    saved = results.load(path) if path.exists() else Results()
    if args.tune or args.seconds:
        tune_all(chosen, args.tune or MAX_TRIALS, args.seconds)
    if args.compile_ahead:
        compile_ahead([(side, case) for side in args.sides for case in chosen], args.timeout)
    complete = (
        args.redraw or not args.sides or measure(chosen, args.sides, args.timeout, saved, path, {})
    )
    if saved.rows:
        publish(saved, path)
    sys.exit(0 if complete else "Some sides have no time: see the notes under the tables.")


def tune_all(chosen: Sequence[Case], trials: int, budget: float | None) -> None:
    waiting = sorted((case for case in chosen if spent(case) < trials), key=spent)
    end = time.monotonic() + (budget or 0)
    for n, case in enumerate(waiting):
        seconds = (end - time.monotonic()) / (len(waiting) - n) if budget else None
        if seconds is not None and seconds <= 0:
            break
        progress(case.name, "tune", tune(case, trials, seconds))


def spent(case: Case) -> int:
    device = hardware.device_name(Machine.of(case.target))
    records = tuner.read_log(case.working_log) if case.working_log.exists() else []
    return sum(isinstance(r, KernelRecord) and r.device == device for r in records)


def tune(case: Case, trials: int, seconds: float | None, workers: int | None = None) -> str:
    """Resumes from the working log, exports its best records to logs/, and says how it went."""
    start, budget = time.monotonic(), {"trials": max(trials - spent(case), 0), "seconds": seconds}
    try:
        if case.through == "pytorch":
            operator = tuner.pytorch.op(case.workload.forward, log=case.working_log)
            operator.tune(*sides.leaves(reference.draw(case)[0]), **budget)
        else:
            tuner.tune(*case.step(), case.target, log=case.working_log, workers=workers, **budget)
    except tuner.TuningError as error:
        return str(error)
    tuner.export(case.working_log, case.best_log, "best", overwrite=True)
    return f"{spent(case)} trials, the last in {time.monotonic() - start:.0f} s"


def compile_ahead(pairs: Sequence[tuple[str, Case]], timeout: float) -> dict[tuple[str, str], str]:
    """Fills the sides' caches on all the cores. Says what went wrong, by side and workload."""
    slowest_first = [pair for pair in reversed(pairs) if pair[0] != "eager"]
    outcomes = side_by_side(_rehearse, slowest_first, available_cores(), timeout)
    return {(side, case.name): why for (side, case), why in outcomes if why}


def _rehearse(pair: tuple[str, Case]) -> None:
    sides.rehearse(*pair)


def measure(
    chosen: Sequence[Case],
    wanted: Sequence[str],
    timeout: float,
    saved: Results,
    path: Path,
    known: Mapping[tuple[str, str], Measurement],
) -> bool:
    """Saves after every measurement. False if a side failed.

    `known` are not measured again. They go by side and workload.
    """
    ready = []
    for case, row in in_own_process(_prepare, chosen, timeout):
        if isinstance(row, str):
            progress(case.name, "prepare", row)
            continue
        if (earlier := saved.rows.get(case.name)) and earlier.device == row.device:
            row.sides = earlier.sides
        row.sides |= {side: each for (side, name), each in known.items() if name == case.name}
        saved.rows[case.name] = row
        ready.append(case)
    saved.rows = {name: saved.rows[name] for name in sorted(saved.rows, key=cases.order)}
    libraries = ["apache-tvm", "torch", *["jax"] * ("jax" in wanted)]
    saved.versions |= {name: importlib.metadata.version(name) for name in libraries}
    complete = len(ready) == len(chosen)
    for side in wanted:
        missing = [case for case in ready if (side, case.name) not in known]
        for case, result in in_own_process(partial(sides.measure, side), missing, timeout):
            result = Measurement(note=result) if isinstance(result, str) else result
            saved.rows[case.name].sides[side] = result
            saved.save(path)
            complete &= bool(result.seconds or not result.note)
            time_taken = f"{1e3 * result.seconds:.3f} ms" if result.seconds else "no time"
            progress(case.name, side, f"{time_taken} {result.note}")
    return complete


def publish(saved: Results, path: Path) -> None:
    import report  # the sides' processes import this file, and have no use for matplotlib

    text = report.markdown(saved)
    print(text, end="")
    path.with_suffix(".md").write_text(text, encoding="utf-8")
    report.chart(saved, path.with_suffix(".png"))
    print(f"Wrote {path.with_suffix('')}.json, .md and .png", file=sys.stderr)


def _prepare(case: Case) -> results.Row:
    if case.device == "cpu":
        reference.load(case)  # which leaves the answers on disk
    time.sleep(0.05)  # lets PyTorch's idle threads stop spinning
    return bounds.describe(case)


def progress(name: str, stage: str, text: str) -> None:
    print(f"{time.strftime('%X')} {stage:8} {name:16} {text}", file=sys.stderr)


if __name__ == "__main__":
    main()
