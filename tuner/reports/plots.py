"""How a search went, as a picture."""

import itertools

from matplotlib.figure import Figure

from tuner.files import PathLike
from tuner.log.logfile import Logs, read_log
from tuner.reports.summaries import grouped


def plot(logs: Logs, path: PathLike) -> None:
    """Draws each kernel's best time so far against its trials. The suffix picks the format."""
    groups = [group for group in grouped(read_log(logs)) if group[0]]
    if not groups:
        raise ValueError("the log has no trials to plot")
    figure = Figure((8, 3.2 * len(groups)), layout="constrained")
    for axes, (trials, _, first) in zip(
        figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True
    ):
        for group in trials.values():
            best = list(itertools.accumulate((1e3 * trial.seconds for trial in group), min))
            label = group[0].summary[:60].replace("$", r"\$")
            axes.step(range(1, len(best) + 1), best, ".-", where="post", label=label)
        axes.set(xlabel="trials", ylabel="best time (ms)", yscale="log")
        axes.set_title(f"{first.program[:12]} on {first.device}", parse_math=False)
        axes.legend(fontsize="x-small")
    figure.savefig(path)
