"""What the cost model is worth: trials needed to come within 5% of the best known time.

Random configs of each kernel are measured once, and searches are then replayed inside that log.
The default and its rivals, with which the tuner starts, are left out, so that only the ranking is
compared. The kernels are those of held_out.py, and some generated ones that were not trained on.
"""

import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import generated
import numpy as np
import sampling
from held_out import argument_parser, backward_kernel
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from schedules.task import Config, Task
from tuner.log.records import canonical
from tuner.search.evolution import KernelSearch
from tuner.search.learned_model import CostModel, Samples
from tuner.search.train_model import logged_groups

SEEDS = range(5)
BATCH = 6
NEAR = 1.05
_GENERATED = 1, 4, 6, 11, 13, 14  # their families


class Replay:
    """A kernel whose whole space is the configs in a log."""

    def __init__(self, group: Samples) -> None:
        self._candidates = {candidate.key: candidate for candidate, _ in group}
        self._configs = [candidate.config for candidate, _ in group]
        self._knobs = {key: set(knobs(c.config)) for key, c in self._candidates.items()}

    def default(self) -> Config:
        return min(self._configs, key=self.predicted)

    def rivals(self) -> list[Config]:
        return []

    def sample(self, rng: random.Random) -> Config:
        return rng.choice(self._configs)

    def mutate(self, config: Config, rng: random.Random) -> Config:
        own = self._knobs[canonical(config)]
        nearest = sorted(self._knobs, key=lambda key: len(self._knobs[key] ^ own))
        return self._candidates[rng.choice(nearest[1:9])].config

    def predicted(self, config: Config) -> float:
        return self._candidates[canonical(config)].predicted

    def features(self, config: Config) -> dict[str, float]:
        return self._candidates[canonical(config)].features


def knobs(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Each plain value of a config, with where it stands."""
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from knobs(part, (*path, key))
    else:
        yield (*path, value)


def collect(graph: generated.Graph, log: Path, trials: int) -> tuple[Task, Samples]:
    """The trials of the kernel that takes most of the time."""
    rng, shares = random.Random(0), [0.3]

    def configs_for(task: Task, share: float) -> list[Config]:
        if share <= max(shares):
            return []
        shares.append(share)
        drawn = {canonical(c): c for c in (task.sample(rng) for _ in range(2 * trials))}
        chosen = [task.default(), *task.rivals()]
        return [config for config in drawn.values() if config not in chosen][:trials]

    if not log.exists():
        log.parent.mkdir(parents=True, exist_ok=True)
        sampling.measure(graph, log, configs_for)
    return logged_groups(log, "cpu")[-1]


def guided(group: Samples, seed: int) -> list[float]:
    """Times in the order that the tuner would measure them."""
    seconds = {candidate.key: time for candidate, time in group}
    model, order = CostModel(), [float("inf")]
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
    parser.add_argument("--trials", type=int, default=120, help="the size of each kernel's log")
    args = parser.parse_args()
    graphs = {name: backward_kernel(name) for name in args.names}
    for name, (*_, graph) in (generated.operator(2 * generated.HELD_OUT + n) for n in _GENERATED):
        graphs[name.split()[0]] = graph
    figure = Figure((12, 2.6 * -(-len(graphs) // 3)), layout="constrained")

    print("| Kernel | Configs | XGBoost | Estimate | Random | Spearman (estimate's) |")
    print("|---|---:|---:|---:|---:|---:|")
    rows = []
    for position, (name, graph) in enumerate(graphs.items(), 1):
        task, group = collect(graph, args.folder / f"{name}.jsonl", args.trials)
        candidates, times = [c for c, _ in group], [time for _, time in group]
        estimates = [task.estimate(candidate.config) for candidate in candidates]
        runs = {
            "XGBoost": [guided(group, seed) for seed in SEEDS],
            "estimate alone": [[times[n] for n in np.argsort(estimates)]],
            "random": [random.Random(seed).sample(times, len(times)) for seed in range(1000)],
        }
        axes, needed = figure.add_subplot(-(-len(graphs) // 3), 3, position), []
        for label, orders in runs.items():
            curves = best_so_far(orders, times)
            needed.append(float(((curves > NEAR).sum(1) + 1).mean()))
            axes.step(range(1, len(times) + 1), curves.mean(0), where="post", label=label)
        axes.set(title=name, xlabel="trials", ylabel="best time / best known", xscale="log")
        axes.set_ylim(0.98, 2)
        axes.legend()
        rows.append(needed)
        shipped, alone = (
            spearmanr(scores, times).statistic
            for scores in ([c.predicted for c in candidates], estimates)
        )
        counts = " | ".join(f"{count:.1f}" for count in needed)
        correlations = f"{shipped:.2f} ({alone:.2f})"
        print(
            f"| `{name}` | {len(group)} | {counts} | {correlations} |",
            flush=True,
        )
    for label, mean in ("Mean", statistics.fmean), ("Geometric mean", statistics.geometric_mean):
        means = " | ".join(f"{mean(column):.1f}" for column in zip(*rows, strict=True))
        print(f"| {label} | | {means} | |")
    figure.savefig(args.folder / "search.png", dpi=110)
    print(f"plot: {args.folder / 'search.png'}")


if __name__ == "__main__":
    main()
