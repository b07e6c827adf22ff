"""What the cost model is worth: trials needed to come within 5% of the best known time.

Random configs of each backward kernel are measured once, into a log that later runs extend.
Searches are then replayed inside that log. The hardware model's own picks, with which the tuner
starts, are left out, so that only the ranking is compared.
"""

import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from held_out import argument_parser, backward_kernel
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import tuner
from schedules.task import Config
from tuner.log.records import canonical
from tuner.search.evolution import KernelSearch
from tuner.search.learned_model import CostModel, Group
from tuner.search.train_model import logged_groups

SEEDS = range(5)
BATCH = 6
NEAR = 1.05


class Replay:
    """A kernel whose whole space is the configs in a log."""

    def __init__(self, group: Group) -> None:
        self._candidates = {candidate.key: candidate for candidate, _ in group}
        self._configs = [candidate.config for candidate, _ in group]
        self._knobs = {key: set(knobs(c.config)) for key, c in self._candidates.items()}

    def default(self) -> Config:
        return min(self._configs, key=self.estimate)

    def rivals(self) -> list[Config]:
        return []

    def sample(self, rng: random.Random) -> Config:
        return rng.choice(self._configs)

    def mutate(self, config: Config, rng: random.Random) -> Config:
        own = self._knobs[canonical(config)]
        nearest = sorted(self._knobs, key=lambda key: len(self._knobs[key] ^ own))
        return self._candidates[rng.choice(nearest[1:9])].config

    def estimate(self, config: Config) -> float:
        return self._candidates[canonical(config)].estimate

    def features(self, config: Config) -> dict[str, float]:
        return self._candidates[canonical(config)].features


def knobs(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Each plain value of a config, with where it stands."""
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from knobs(part, (*path, key))
    else:
        yield (*path, value)


def collect(name: str, log: Path, trials: int) -> Group:
    """The trials of the kernel that got most of them, which is the one that takes the time."""
    # Trials of a kernel that the generator no longer makes do not count.
    done = sum(len(group) for _, group in logged_groups(log, "cpu")) if log.exists() else 0
    if done < trials:
        tuner.tune(*backward_kernel(name), trials=trials - done, log=log, seed=done, explore=1)
    task, group = max(logged_groups(log, "cpu"), key=lambda pair: len(pair[1]))
    chosen = [task.default(), *task.rivals()]
    return [pair for pair in group if pair[0].config not in chosen]


def guided(group: Group, seed: int) -> list[float]:
    """Times in the order that the tuner would measure them."""
    seconds = {candidate.key: time for candidate, time in group}
    model, order = CostModel.for_kind("cpu"), [float("inf")]
    search = KernelSearch(Replay(group), random.Random(seed))
    while min(order) > min(seconds.values()) and (batch := search.propose(BATCH, model)):
        for config in batch:
            order.append(seconds[canonical(config)])
            search.observe(config, order[-1])
        model.fit([search.examples()])
    return order[1:]


def best_so_far(orders: list[list[float]], times: list[float]) -> np.ndarray:
    """A row for each run, relative to the best time."""
    padded = [order + order[-1:] * (len(times) - len(order)) for order in orders]
    return np.minimum.accumulate(padded, axis=1) / min(times)


def main() -> None:
    parser = argument_parser(__doc__, "search")
    parser.add_argument("--trials", type=int, default=400, help="the size of each kernel's log")
    args = parser.parse_args()
    figure = Figure((12, 3.2 * -(-len(args.names) // 3)), layout="constrained")

    print("| Kernel | Configs | XGBoost | Estimate | Random | Ratio | Spearman (estimate's) |")
    print("|---|---|---|---|---|---|---|")
    ratios = []
    for position, name in enumerate(args.names, 1):
        group = collect(name, args.folder / f"{name}.jsonl", args.trials)
        candidates, times = [c for c, _ in group], [time for _, time in group]
        estimates = [candidate.estimate for candidate in candidates]
        runs = {
            "XGBoost": [guided(group, seed) for seed in SEEDS],
            "estimate alone": [[times[n] for n in np.argsort(estimates)]],
            "random": [random.Random(seed).sample(times, len(times)) for seed in range(1000)],
        }
        axes, needed = figure.add_subplot(-(-len(args.names) // 3), 3, position), []
        for label, orders in runs.items():
            curves = best_so_far(orders, times)
            needed.append(float(((curves > NEAR).sum(1) + 1).mean()))
            axes.step(range(1, len(times) + 1), curves.mean(0), where="post", label=label)
        axes.set(title=name, xlabel="trials", ylabel="best time / best known", xscale="log")
        axes.set_ylim(0.98, 2)
        axes.legend()
        ratios.append(needed[2] / needed[0])
        shipped, alone = (
            spearmanr(scores, times).statistic
            for scores in (CostModel.for_kind("cpu").predict(candidates), estimates)
        )
        counts = " | ".join(f"{count:.1f}" for count in needed)
        correlations = f"{shipped:.2f} ({alone:.2f})"
        print(
            f"| `{name}` | {len(group)} | {counts} | {ratios[-1]:.1f}x | {correlations} |",
            flush=True,
        )
    print(f"| Geometric mean | | | | | {statistics.geometric_mean(ratios):.1f}x | |")
    figure.savefig(args.folder / "search.png", dpi=110)
    print(f"plot: {args.folder / 'search.png'}")


if __name__ == "__main__":
    main()
