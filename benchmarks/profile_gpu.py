"""Profiles each kernel of the tuned workloads with Nsight Compute, and prints a table."""

import argparse
import csv
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cases
import reference
from cases import Case

import tuner

_SHARE = ".avg.pct_of_peak_sustained_elapsed"
METRICS = {
    "us": "gpu__time_duration.sum",
    "registers": "launch__registers_per_thread",
    "warps %": "sm__warps_active" + _SHARE,
    "issue %": "smsp__issue_active" + _SHARE,
    "FMA %": "sm__pipe_fma_cycles_active" + _SHARE,
    "ALU %": "sm__pipe_alu_cycles_active" + _SHARE,
    "L1 %": "l1tex__throughput" + _SHARE,
    "L2 %": "lts__throughput" + _SHARE,
    "memory %": "dram__throughput" + _SHARE,
}
STALLS = {
    reason: f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio"
    for reason in [
        "long_scoreboard",
        "short_scoreboard",
        "barrier",
        "mio_throttle",
        "lg_throttle",
        "math_pipe_throttle",
        "no_instruction",
        "dispatch_stall",
        "wait",
    ]
}


def kernel_of(case: Case) -> tuner.Kernel:
    return tuner.compile(
        *case.step(), "cuda", log=case.best_log if case.best_log.exists() else None
    )


def profile(chosen: Sequence[Case]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.csv")
        command = ["ncu", "--clock-control=none", "--kernel-name=regex:^main_kernel", "--csv"]
        command += ["--page=raw", "--print-units=base", f"--log-file={report}"]
        command += [f"--metrics={','.join((METRICS | STALLS).values())}"]
        names = [case.name for case in chosen]
        subprocess.run([*command, sys.executable, __file__, "--once", *names], check=True)
        lines = [line for line in report.read_text().splitlines() if line.startswith('"')]
    _, *rows = csv.DictReader(lines)  # the first holds the units
    print("workload", "grid", "block", *METRICS, "warps stalled, for each that issues", sep=" | ")
    owners = iter(names)
    for row in rows:
        owner = next(owners) if row["Kernel Name"] == "main_kernel" else ""
        values = {
            name: float(row[key].replace(",", "")) for name, key in (METRICS | STALLS).items()
        }
        values["us"] /= 1e3
        worst = sorted(STALLS, key=values.__getitem__)[:-3:-1]
        sizes = (row[key].strip("(").split(",")[0] for key in ("Grid Size", "Block Size"))
        stalls = ", ".join(f"{reason} {values[reason]:.1f}" for reason in worst)
        print(owner, *sizes, *(f"{values[name]:.0f}" for name in METRICS), stalls, sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="by default, all")
    parser.add_argument("--once", action="store_true", help="only run each step once")
    args = parser.parse_args()
    chosen = cases.select(args.names, None, "cuda", "cuda", "kernel")
    if not args.once:
        return profile(chosen)
    for case in chosen:
        inputs, head = reference.draw(case)
        kernel_of(case)(*inputs, head)[0].sum().item()


if __name__ == "__main__":
    main()
