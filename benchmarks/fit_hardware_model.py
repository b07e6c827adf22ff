"""Refits a hardware model's numbers to the trials in tuning logs, and prints those that moved.

Copy them into schedules/KIND/model/constants.py, then retrain XGBoost, which learns the rest.
"""

import argparse
import dataclasses
import importlib

import numpy as np

from schedules.space import descend
from tuner.search.train_model import logged_groups

_FACTORS = 1.25, 1 / 1.25, 3, 1 / 3
_LEAST_GAIN = 0.002
_SHARES = "overlap", "exposed"  # which the model also takes from 1
_SAME_FOR_ALL_TRIALS = ("launch_seconds",)  # so the differences between trials cannot tell it


def fit(logs: list[str], kind: str) -> tuple[dict[str, float], float, float]:
    """The new numbers, and the error before and after."""
    record = importlib.import_module(f"schedules.{kind}.model.constants").FITTED
    groups = [(task, samples) for task, samples in logged_groups(logs, kind) if len(samples) > 2]
    if not groups:
        raise ValueError(f"the logs have no {kind} kernel with three or more valid trials")
    names, start = zip(*dataclasses.asdict(record).items(), strict=True)
    known: dict[tuple[float, ...], float] = {}

    def error(values: tuple[float, ...]) -> float:
        """The spread of log(time / estimate) within each kernel. Its fastest trials count most."""
        if values not in known:
            vars(record).update(zip(names, values, strict=True))
            spreads = []
            for task, samples in groups:
                task.forget_estimates()
                times = np.array([seconds for _, seconds in samples])
                ratios = np.log(times / [task.estimate(c.config) for c, _ in samples])
                spreads.append(np.cov(ratios, aweights=times.min() / times, bias=True))
            known[values] = float(np.sqrt(np.mean(spreads)))
        return known[values]

    def scaling(n: int):
        most = 1 if names[n] in _SHARES else np.inf
        return lambda old: [(*old[:n], min(old[n] * f, most), *old[n + 1 :]) for f in _FACTORS]

    free = [n for n, name in enumerate(names) if name not in _SAME_FOR_ALL_TRIALS]
    best = descend(start, list(map(scaling, free)), error, _LEAST_GAIN)
    vars(record).update(zip(names, start, strict=True))
    moved = {name: new for name, old, new in zip(names, start, best, strict=True) if new != old}
    return moved, error(start), error(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", metavar="LOG")
    parser.add_argument("--kind", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    try:
        moved, before, after = fit(args.logs, args.kind)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(f"The error of the log of the time goes from {before:.3f} to {after:.3f}.")
    print(*(f"{name}: float = {value:.3g}" for name, value in moved.items()), sep="\n")


if __name__ == "__main__":
    main()
