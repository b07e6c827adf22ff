"""Summaries of logs as tables."""

from rich.console import Console
from rich.table import Column, Table

from tuner.log.logfile import Logs
from tuner.reports.summaries import Summary, summarize


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} us"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_summary(summary: Summary) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    sizes = f", sizes {summary.sizes}" if summary.sizes else ""
    console.print(_printable(f"{summary.name} {summary.signature}"), style="bold")
    console.print(_printable(f"on {summary.device}{sizes}"))
    numbers = (
        Column(name, justify="right", no_wrap=True)
        for name in ("trials", "default", "tuned", "speed-up")
    )
    table = Table(Column("kernel", overflow="fold"), *numbers)

    def add(label: str, trials: int, default: float | None, tuned: float | None) -> None:
        ratio = f"{default / tuned:.2f}x" if default and tuned else "-"
        table.add_row(
            _printable(label), str(trials), format_seconds(default), format_seconds(tuned), ratio
        )

    for kernel in summary.kernels:
        if kernel.used:
            add(kernel.summary, kernel.trials, kernel.default_seconds, kernel.best_seconds)
    if others := sum(kernel.trials for kernel in summary.kernels if not kernel.used):
        add("kernels of other fusions", others, None, None)
    table.add_section()
    add("whole program", summary.trials, summary.default_seconds, summary.tuned_seconds)
    console.print(table)
    if summary.failures:
        console.print("failed: " + ", ".join(f"{n} {kind}" for kind, n in summary.failures.items()))


def show(logs: Logs) -> None:
    """Prints default against tuned time for each program in the logs."""
    for summary in summarize(logs):
        print_summary(summary)
