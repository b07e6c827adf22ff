"""Collects trials of generated operators within a time limit, then retrains the shipped model.

A later run adds to the same log. It samples around the new model's choices, and so mends them.
"""

import argparse
import gc
import random
import time
from pathlib import Path
from typing import Any

import generated
import sampling

import tuner
from schedules.task import Config, Task
from tuner.log.records import ProgramRecord


def tuned(seed: int, target: str, log: Path, **budget: Any) -> str:
    """Collects by tuning, which any target can do, and says how it went."""
    name, graphs = generated.operator(seed, target)
    try:
        outcome = tuner.tune(*graphs[-1], target, log=log, seed=seed, explore=0.5, **budget).tuning
    except tuner.TuningError as error:
        return f"{name}: {error}"
    return f"{name}: {outcome.trials} trials {dict(outcome.failures)}"


def sampled(seed: int, log: Path, trials: int) -> str:
    (name, graphs), rng = generated.operator(seed), random.Random(seed)

    def configs_for(task: Task, share: float) -> list[Config]:
        count = round(trials * (share / len(graphs)) ** 0.7)
        return sampling.varied(task, count, rng) if count > 4 and task.default() else []

    return f"{name}: {sum(sampling.measure(graph, log, configs_for) for graph in graphs)} trials"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--trials", type=int, default=18, help="for an operator of one kernel")
    parser.add_argument("--first", type=int, help="seed; by default, beyond those in the log")
    parser.add_argument("--log", type=Path, default=Path("build/training.jsonl"))
    args = parser.parse_args()
    records = tuner.read_log(args.log) if args.log.exists() else []
    first = args.first or sum(isinstance(record, ProgramRecord) for record in records)
    end = time.monotonic() + args.seconds
    gc.set_threshold(100_000)
    for seed in range(first, generated.HELD_OUT):
        if time.monotonic() > end:
            break
        print(time.strftime("%X"), seed, sampled(seed, args.log, args.trials), flush=True)
    print("trained on", tuner.train_model(args.log), "trials")


if __name__ == "__main__":
    main()
