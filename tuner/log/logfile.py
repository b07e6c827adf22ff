"""Reads and appends to tuning logs: JSON Lines that several processes may share."""

import codecs
import contextlib
import fcntl
import os
import warnings
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Literal

import msgspec

from tuner.errors import LogError, LogWarning
from tuner.files import PathLike
from tuner.log.records import FORMAT, TAG, ProgramRecord, Record

Logs = PathLike | Iterable[PathLike]

_OPENING = f'{{"{TAG}":'.encode()
_MAX_WARNINGS = 5
_decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def paths_of(logs: Logs) -> list[Path]:
    return [Path(logs)] if isinstance(logs, str | os.PathLike) else list(map(Path, logs))


class _Heading(msgspec.Struct, gc=False):
    kind: Literal["program", "kernel", "step"] = msgspec.field(name=TAG)
    format: Literal[1]
    program: str
    kernel: str | None = None


class Index:
    """The lines of logs, with just their keys decoded: a look-up then pays only for its own."""

    def __init__(self, logs: Logs) -> None:
        self._files = [(path, _scan(path)) for path in paths_of(logs)]

    def records(self, program: str | None = None, kernels: Container[str] = ()) -> list[Record]:
        """All of them, or those of one program and of some kernels."""
        records = []
        for path, lines in self._files:
            damaged = []
            for number, line, heading in lines:
                if program in (None, heading.program) or (heading.kernel or "") in kernels:
                    try:
                        records.append(_decoder.decode(line))
                    except _UNREADABLE as error:
                        damaged.append((number, str(error)))
            _warn(path, damaged)
        return records

    def programs(self) -> list[ProgramRecord]:
        found = []
        for _, lines in self._files:
            for line in (line for _, line, heading in lines if heading.kind == "program"):
                with contextlib.suppress(*_UNREADABLE):  # `records` tells of it
                    found.append(msgspec.json.decode(line, type=ProgramRecord))
        return list({record.program: record for record in found}.values())


def read_log(logs: Logs) -> list[Record]:
    """The records of one log or several. Damaged lines are skipped with a LogWarning."""
    return Index(logs).records()


def _scan(path: Path) -> list[tuple[int, bytes, _Heading]]:
    lines, damaged, decode = [], [], msgspec.json.Decoder(_Heading).decode
    with path.open("rb", buffering=1 << 20) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        for number, line in enumerate(file, 1):
            line = line.removeprefix(codecs.BOM_UTF8)
            if number == 1:
                _refuse_other_text(line, path)
            try:
                lines.append((number, line, decode(line)))
            except _UNREADABLE as error:
                if line.strip() and not _is_torn(line):
                    _refuse_newer(line, f"{path}:{number}")
                    damaged.append((number, str(error)))
    if damaged and not lines:
        raise LogError(f"{path}:{damaged[0][0]}: not a te-adjoint tuning log ({damaged[0][1]})")
    _warn(path, damaged)
    return lines


def _refuse_other_text(first_line: bytes, path: Path) -> None:
    """Appending to such a file would spoil it."""
    if first_line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{")):
        raise LogError(f"{path} is in UTF-16: save it as UTF-8")
    if first_line.startswith(_OPENING) and b"\r{" in first_line:
        raise LogError(f"{path} ends its lines with CR alone: save it with LF or CRLF")


def _warn(path: Path, damaged: list[tuple[int, str]]) -> None:
    notes = [f"{path}:{number}: skipped a damaged line ({why})" for number, why in damaged]
    if len(notes) > _MAX_WARNINGS:
        notes[_MAX_WARNINGS:] = [f"{path}: skipped {len(notes) - _MAX_WARNINGS} more damaged lines"]
    for note in notes:
        warnings.warn(note, LogWarning, stacklevel=2)


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of a record whose writer was stopped."""
    if line.endswith(b"\n") or line[: len(_OPENING)] != _OPENING[: len(line)]:
        return False
    try:
        msgspec.json.decode(line)
    except _UNREADABLE:
        return True
    return False


def _refuse_newer(line: bytes, place: str) -> None:
    try:
        fields = msgspec.json.decode(line, type=dict)
    except _UNREADABLE:
        return
    if TAG in fields and isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise LogError(
            f"{place}: log format {version} is newer than this release reads ({FORMAT}); "
            "upgrade te-adjoint"
        )


def encode(record: Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def append(path: Path, record: Record) -> None:
    """Adds one line, which outlives this process once the call returns."""
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            tail = _last_line(file.fileno(), size)
            if _is_torn(tail):
                file.truncate(size - len(tail))
            elif tail:
                file.write(b"\n")
            file.write(encode(record))
    except OSError as error:
        raise OSError(
            error.errno, f"cannot append to the log ({error.strerror})", str(path)
        ) from None


def _last_line(descriptor: int, size: int) -> bytes:
    """What follows the last newline."""
    length = 1
    while True:
        length = min(length * 64, size)
        _, newline, tail = os.pread(descriptor, length, size - length).rpartition(b"\n")
        if newline or length == size:
            return tail
