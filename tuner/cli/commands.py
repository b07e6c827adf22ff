"""The te-adjoint command. Each subcommand imports what it needs, so that --help is instant."""

import contextlib
import importlib
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import click

import tuner

Command = Callable[..., None]
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, RuntimeError)


def _options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _parse_sizes(context: Any, option: Any, pairs: Sequence[str]) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in (pair.split("=") for pair in pairs)}
    except ValueError:
        raise click.BadParameter("write it as NAME=INTEGER") from None


def _parse_target(context: Any, option: Any, text: str) -> Any:
    import json

    try:
        return json.loads(text) if text.startswith("{") else text
    except ValueError as error:
        raise click.BadParameter(f"it is not valid JSON ({error})") from None


_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_logs = click.argument(
    "logs", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False)
)
_operator = _options(
    click.argument("operator"),
    click.option(
        "--shape",
        "-s",
        "shapes",
        multiple=True,
        help="One per input: 512x128, batch,128 or 4096:int64.",
    ),
    _json,
)
_dtype = click.option("--dtype", default="float32", help="For shapes that name none.")
_program = _options(
    _operator,
    _dtype,
    click.option(
        "--size", "sizes", multiple=True, callback=_parse_sizes, help="A symbolic size: batch=64."
    ),
    click.option(
        "--target",
        default="llvm",
        callback=_parse_target,
        help="llvm, cuda, cuda:1, cuda+tf32, or JSON.",
    ),
    click.option("--forward", is_flag=True, help="Leave the gradients out."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="te-adjoint")
def commands() -> None:
    """Derives, checks, tunes and times the gradients of TVM tensor expressions.

    OPERATOR is FILE.py:FUNCTION, a function of te.Tensors, or one of the examples l1_distance,
    matmul, conv3x3 and layer_norm.
    """


def _load(
    operator: str, shapes: Sequence[str], dtype: str, *, step: bool, small: bool = False
) -> Any:
    if "torch" not in sys.modules:  # TVM would spend seconds importing it
        sys.modules["torch"] = None  # type: ignore[assignment]
        importlib.import_module("tvm")
        del sys.modules["torch"]
    from tuner.cli.loading import load_operator

    tensors = load_operator(operator, shapes, dtype, small)
    return tuner.training_step(*tensors) if step else tensors


def _print_json(result: Any) -> None:
    import msgspec

    click.echo(msgspec.json.encode(result, enc_hook=str))  # TVM has a string type of its own


@commands.command()
@_operator
@_dtype
def grad(operator: str, shapes: Sequence[str], dtype: str, as_json: bool) -> None:
    """Print the equations of an operator and its gradients."""
    _, outputs = _load(operator, shapes, dtype, step=True)
    import adjoint

    text = adjoint.equations(outputs)
    if as_json:
        _print_json(
            {"outputs": [output.name for output in outputs], "equations": text.splitlines()}
        )
    else:
        click.echo(text)


@commands.command()
@_operator
@click.option(
    "--order", default=1, type=click.IntRange(1), help="Check derivatives up to this order."
)
@click.option("--seed", default=0, type=click.IntRange(0))
def check(operator: str, shapes: Sequence[str], order: int, seed: int, as_json: bool) -> None:
    """Check an operator's gradients against finite differences."""
    inputs, outputs = _load(operator, shapes, "float64", step=False, small=True)
    import adjoint
    from tuner.autograd.training_step import floats_of

    try:
        report = adjoint.check_gradients(floats_of(outputs), inputs, order=order, seed=seed)
    except adjoint.GradientMismatchError as error:
        if as_json:
            _print_json({"ok": False, "report": str(error)})
        raise click.ClickException(str(error)) from None
    if as_json:
        _print_json({"ok": True, "report": str(report)})
    else:
        click.echo(report)


@commands.command()
@_program
@click.option(
    "--trials", type=click.IntRange(0), help="Candidates to measure: 64, unless --seconds is given."
)
@click.option("--seconds", type=float, help="A limit on wall time.")
@click.option(
    "--log",
    type=click.Path(dir_okay=False),
    help="The log to resume and extend: logs/FUNCTION.jsonl.",
)
@click.option("--seed", default=0, type=click.IntRange(0))
@click.option("--workers", type=click.IntRange(1), help="Local worker processes.")
@click.option("--cluster", metavar="ADDRESS", help="Measure on this Dask scheduler's workers.")
def tune(
    operator: str,
    shapes: Sequence[str],
    dtype: str,
    forward: bool,
    as_json: bool,
    log: str | None,
    **options: Any,
) -> None:
    """Tune an operator's training step, and log every trial."""
    inputs, outputs = _load(operator, shapes, dtype, step=not forward)
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    from tuner.reports.tables import print_summary

    log = log or f"logs/{operator.rpartition(':')[2]}.jsonl"
    columns = *Progress.get_default_columns()[:3], TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
    task = bar.add_task("", total=1)
    with contextlib.ExitStack() as stack:

        def advance(outcome: Any) -> None:
            failed = f", {outcome.failures.total()} failed" if outcome.failures else ""
            description = f"{outcome.trials} trials checked{failed}"
            bar.update(task, completed=outcome.fraction, description=description)
            if not bar.live.is_started:  # only now, so that a mistake gives just its one line
                stack.enter_context(bar)

        outcome = tuner.tune(inputs, outputs, log=log, progress=advance, **options).tuning
    assert outcome
    summaries = [
        s
        for s in tuner.summarize(log)
        if (s.program, s.sizes, s.target, s.device) == outcome.subject
    ]
    if as_json:
        result = {
            name: value
            for name, value in vars(outcome).items()
            if name not in ("fraction", "subject")
        }
        _print_json(
            result
            | {
                "failures": dict(outcome.failures),
                "log": log,
                "summary": next(iter(summaries), None),
            }
        )
        return
    for summary in summaries:
        print_summary(summary)
    click.echo(f"log: {log}")


@commands.command()
@_program
@click.option(
    "--log", type=click.Path(exists=True, dir_okay=False), help="Also time this log's best configs."
)
@click.option(
    "--seconds",
    default=1.0,
    type=click.FloatRange(0, 3600, min_open=True),
    help="How long to time for.",
)
def bench(
    operator: str, shapes: Sequence[str], dtype: str, forward: bool, as_json: bool, **options: Any
) -> None:
    """Time calls of an operator's training step, without searching."""
    inputs, outputs = _load(operator, shapes, dtype, step=not forward)
    from tuner.cli.bench import time_calls
    from tuner.reports.tables import format_seconds

    times = time_calls(inputs, outputs, **options)
    if as_json:
        _print_json(
            {name: {"seconds": statistics.median(row), "times": row} for name, row in times.items()}
        )
        return
    for name, row in times.items():
        low, median, high = map(format_seconds, statistics.quantiles(row))
        click.echo(f"{name}: {median} (quartiles {low} to {high})")


@commands.command()
@_logs
@click.option(
    "--plot", type=click.Path(dir_okay=False), help="Draw best time against trials to this file."
)
@_json
def show(logs: Sequence[str], plot: str | None, as_json: bool) -> None:
    """Summarise tuning logs."""
    if as_json:
        _print_json(tuner.summarize(logs))
    else:
        tuner.show(logs)
    if plot:
        tuner.plot(logs, plot)


@commands.command()
@_logs
@click.option(
    "--output", "-o", required=True, type=click.Path(), help="The file or folder to write."
)
@click.option(
    "--format", "-f", default="merged", help="merged, best, csv, tvmscript, source or metaschedule."
)
@click.option("--device", help="Keep only this device's records.")
@click.option("--overwrite", is_flag=True, help="Replace an output that exists.")
@_json
def export(logs: Sequence[str], output: str, as_json: bool, **options: Any) -> None:
    """Merge, shrink or convert tuning logs."""
    tuner.export(logs, output, **options)
    if as_json:
        _print_json({"output": output})
    else:
        click.echo(f"wrote {output}")


@commands.command()
@_logs
@click.option("--kind", default="cpu", type=click.Choice(["cpu", "cuda"]))
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False),
    help="Write here, not over the shipped model.",
)
@_json
def train(logs: Sequence[str], kind: str, output: str | None, as_json: bool) -> None:
    """Retrain the shipped cost model on tuning logs."""
    trials = tuner.train_model(logs, kind, output)
    if as_json:
        _print_json({"trials": trials})
    else:
        click.echo(f"trained on {trials} trials")


def _say(level: str, message: object) -> None:
    click.echo(f"{level}: {' '.join(str(message).split())}", err=True)


def main(args: Sequence[str] | None = None) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *details, **more: _say("warning", message)
        try:
            return (
                commands.main(
                    args or sys.argv[1:] or ["--help"], "te-adjoint", standalone_mode=False
                )
                or 0
            )
        except click.ClickException as error:
            _say("error", error.format_message())
            return error.exit_code
        except click.Abort:
            _say("interrupted", "finished trials are in the log")
            return 130
        except _USER_ERRORS as error:
            _say("error", error)
            return 1
