"""Makes the most of ten minutes on a GPU. Run it again, and it goes on where it stopped.

tests      the tests that need a GPU
tune       every workload, several at once
compare    each workload beside its peers, with nothing else running
trials     other operators, for the cost model, until the time is up

Logs and results are written to logs/cuda as they come. `--device cpu` is a rehearsal.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cases
import results
import run
import train_model
from cases import Case
from processes import side_by_side
from results import OURS, PEERS, Measurement, Results

from schedules.resources import available_cores

STAGES = ("tests", "tune", "compare", "trials")
_BUILDERS = 2  # for each program being tuned
_SHORTEST_RUN = 25  # seconds in which a tuning run gets beyond its start


@dataclass(frozen=True)
class Campaign:
    chosen: Sequence[Case]
    wanted: Sequence[str]  # the sides
    trials_each: int
    timeout: float
    end: float

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    @property
    def runs_at_once(self) -> int:
        """More builders than cores, as each also waits for its search and for the device."""
        return max(3 * available_cores() // (2 * _BUILDERS), 1)

    def tests(self) -> None:
        passed = cases.BUILD / f"tests-passed-{self.chosen[0].device}"
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "real_gpu"]
        command += [f"--numprocesses={available_cores()}", "tests/gpu", "tests/schedules/cuda"]
        if not passed.exists() and subprocess.call(command, cwd=cases.ROOT, timeout=self.left) == 0:
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()

    def tune(self) -> None:
        for case, text in side_by_side(self._tune, self.chosen, self.runs_at_once, self.left + 30):
            run.progress(case.name, "tune", text)

    def _tune(self, case: Case) -> str:
        if self.left < _SHORTEST_RUN or run.spent(case) >= self.trials_each:
            return f"{run.spent(case)} trials"
        return run.tune(case, self.trials_each, self.left, _BUILDERS)

    def compare(self) -> None:
        path = cases.results_path(self.chosen)
        saved = results.load(path) if path.exists() else Results()
        known = {
            (side, n): each for n, row in saved.rows.items() for side, each in row.sides.items()
        }
        pairs = [(side, case) for side in self.wanted for case in self.chosen]
        missing = [(side, case) for side, case in pairs if (side, case.name) not in known]
        for (side, name), why in run.compile_ahead(missing, self.timeout).items():
            run.progress(name, side, why)
            if "took over" in why:
                known[side, name] = Measurement(note=f"compiling {why}")
        run.measure(self.chosen, self.wanted, self.timeout, saved, path, known)
        run.publish(saved, path)

    def trials(self) -> None:
        folder = cases.kept_in(self.chosen[0].device) / "trials"
        first = len(list(folder.glob("other-*.jsonl")))
        turns = range(first, first + self.runs_at_once * int(self.left / _SHORTEST_RUN))
        collect = partial(self._collect, folder)
        for turn, text in side_by_side(collect, turns, self.runs_at_once, self.left + 30):
            run.progress(str(turn), "trials", text)

    def _collect(self, folder: Path, turn: int) -> str:
        if self.left < _SHORTEST_RUN:
            return "no time was left"
        log, budget = folder / f"other-{turn:03}.jsonl", {"trials": 64, "seconds": self.left}
        return train_model.tuned(turn, self.chosen[0].target, log, workers=_BUILDERS, **budget)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="by default, all")
    for flag, suite in cases.FLAGS.items():
        add(flag, dest="suite", action="store_const", const=suite, help=f"the {suite} workloads")
    add("--device", choices=["cpu", "cuda"], default="cuda")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--sides", nargs="+", choices=OURS + PEERS, default=OURS + PEERS)
    add("--trials", type=int, default=64, help="for each workload, in all")
    add("--seconds", type=float, default=570, help="after which no new work starts")
    add("--timeout", type=float, default=60, help="seconds for one side of one workload")
    args = parser.parse_args()
    size = "cuda" if args.device == "cuda" else "small"
    try:
        chosen = cases.select(args.names, args.suite, size, args.device, "kernel", args.dtype)
    except ValueError as error:
        parser.error(str(error))
    end = time.monotonic() + args.seconds
    campaign = Campaign(chosen, args.sides, args.trials, args.timeout, end)
    for stage in args.stages:
        if campaign.left > 0:
            run.progress("", stage, f"{campaign.left:.0f} s are left")
            getattr(campaign, stage)()


if __name__ == "__main__":
    main()
