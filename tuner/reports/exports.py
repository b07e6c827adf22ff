"""Turns logs into other files: smaller logs, CSV, code, and a MetaSchedule database."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.files import PathLike, replacing
from tuner.log.history import History, ranking
from tuner.log.logfile import Logs, encode, paths_of, read_log
from tuner.log.records import KernelRecord, Measured, ProgramRecord, Record, StepRecord, canonical
from tuner.reports.summaries import grouped

if TYPE_CHECKING:
    from schedules import Machine, Program
    from tuner.log.history import Choice

FORMATS = ("merged", "best", "csv", "tvmscript", "source", "metaschedule")
_COLUMNS = "kind name program kernel summary device target sizes date seconds failure fusion config"


def export(
    logs: Logs,
    path: PathLike,
    format: str = "merged",
    *,
    device: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a file for "merged", "best" and "csv", and a folder for the other formats."""
    path, logs = Path(path), paths_of(logs)
    if format not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
    if path.exists() and any(log.exists() and path.samefile(log) for log in logs):
        raise ValueError(f"{path} is one of the logs to export: choose another output")
    if path.exists() and not overwrite and (path.is_file() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists: choose another output, or ask to overwrite it")
    unique = {r.program if isinstance(r, ProgramRecord) else encode(r): r for r in read_log(logs)}
    records = [
        r for r in unique.values() if not isinstance(r, Measured) or device in (None, r.device)
    ]
    if not any(isinstance(record, Measured) for record in records):
        raise ValueError("the logs have no measurements" + (f" on {device!r}" if device else ""))
    match format:
        case "merged" | "best":
            with replacing(path) as draft:
                draft.write_bytes(
                    b"".join(map(encode, _best(records) if format == "best" else records))
                )
        case "csv":
            _write_csv(records, path)
        case "metaschedule":
            _write_database(records, path)
        case _:
            _write_code(records, path, format)


def _best(records: Sequence[Record]) -> list[Record]:
    """All that `compile` needs to make the same choices."""
    kept: list[Record] = [record for record in records if isinstance(record, ProgramRecord)]
    for trials, step, _ in grouped(records):
        for kernel, group in trials.items():
            kept += ranking(group)[:1] if step is None or kernel in step.configs else []
        kept += [step] if step else []
    return kept


def _write_csv(records: Sequence[Record], path: Path) -> None:
    names = {r.program: r.name for r in records if isinstance(r, ProgramRecord)}
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _COLUMNS.split())
        writer.writeheader()
        for record in records:
            if isinstance(record, Measured):
                row = _row(record) | {"name": names.get(record.program, "")}
                writer.writerow({column: _cell(value) for column, value in row.items()})


def _row(record: KernelRecord | StepRecord) -> dict[str, Any]:
    shared = "program", "device", "target", "sizes", "date", "fusion"
    row = {column: getattr(record, column) for column in shared}
    row["seconds"] = record.seconds if record.times else ""
    if isinstance(record, StepRecord):
        return row | {"kind": "step", "config": record.configs}
    row |= {"kind": "kernel", "kernel": record.kernel, "summary": record.summary}
    return row | {"failure": str(record.failure or ""), "config": record.config}


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else canonical(value).decode()
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text  # never a spreadsheet formula


def _winners(
    records: Sequence[Record],
) -> Iterator[tuple["Program", "Machine", "Choice", StepRecord | None]]:
    from schedules import Machine
    from tuner.log import program_text

    programs = {r.program: r.graph for r in records if isinstance(r, ProgramRecord)}
    for _, step, first in grouped(records):
        if first.program not in programs:
            raise ValueError(f"the logs lack the program record of {first.program}")
        choice = History(records, first.target, first.device).choice(first.program, first.sizes)
        yield program_text.restore(programs[first.program]), Machine.of(first.target), choice, step


def _write_code(records: Sequence[Record], folder: Path, format: str) -> None:
    from tuner.building.compiler import configs_of, kernel_for, resolve
    from tuner.host.linking import modules_in

    for number, (program, machine, choice, _) in enumerate(_winners(records)):
        if format != "source":
            plan, origins = resolve(program, machine, choice)
            texts = {".py": plan.schedule(configs_of(origins)).mod.script()}
        elif machine.kind == "cuda":
            texts = {".cu": kernel_for(program, machine, choice).source()}
        else:
            modules = modules_in(kernel_for(program, machine, choice).source())
            texts = {f"-{n}.ll" if n else ".ll": text for n, text in enumerate(modules)}
        for ending, text in texts.items():
            with replacing(folder / f"{number}-{program.key[:12]}{ending}") as draft:
                draft.write_text(text, encoding="utf-8")


def _write_database(records: Sequence[Record], folder: Path) -> None:
    from tvm.s_tir import meta_schedule

    from tuner.building.compiler import configs_of, resolve

    if len(devices := {r.device for r in records if isinstance(r, Measured)}) > 1:
        raise ValueError(
            f"a MetaSchedule database cannot tell devices apart: choose one of {sorted(devices)}"
        )
    with (
        replacing(folder / "database_workload.json") as workloads,
        replacing(folder / "database_tuning_record.json") as tunings,
    ):
        database = meta_schedule.database.JSONDatabase(str(workloads), str(tunings))
        for program, machine, choice, step in _winners(records):
            if step is None:
                raise ValueError(
                    f"tuning of {program.key} was cut short: run `tune` again to finish it"
                )
            plan, origins = resolve(program, machine, choice)
            configs = configs_of(origins)
            workload = database.commit_workload(plan.workload(configs))
            schedule = plan.schedule(configs)
            schedule.get_sblock("root")  # TVM passes over a record whose trace is empty
            trace, target = schedule.trace, machine.tvm_target
            database.commit_tuning_record(
                meta_schedule.database.TuningRecord(trace, workload, step.times, target)
            )
