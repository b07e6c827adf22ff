"""Compiled code on disk."""

import contextlib
import hashlib
import os
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import tvm

import adjoint
import schedules
from tuner.files import cache_folder, replacing
from tuner.runtime.binary import Binary
from tuner.runtime.provenance import Origin
from tuner.runtime.saved import DAMAGED_ARCHIVE

MAX_ENTRIES = 4096


def _sources(folder: Path) -> list[Path]:
    return sorted([*folder.rglob("*.py"), *folder.rglob("*.json")])


def _fingerprint() -> str:
    digest = hashlib.sha256(tvm.__version__.encode())
    folders = Path(adjoint.__file__).parent / "ir", Path(schedules.__file__).parent
    for file in (f for folder in [*folders, Path(__file__).parent] for f in _sources(folder)):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


GENERATOR = _fingerprint()
"""Changes with any source that decides what code a config gives."""


def key_of(*parts: Any) -> str:
    return hashlib.sha256(msgspec.json.encode([GENERATOR, *parts], order="sorted")).hexdigest()


def fetch(key: str) -> tuple[Binary, list[Origin]] | None:
    try:
        path = _folder() / key
        with zipfile.ZipFile(path) as archive:
            entry = msgspec.msgpack.decode(archive.read("entry"), type=tuple[Binary, list[Origin]])
    except DAMAGED_ARCHIVE:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return entry


def store(key: str, binary: Binary, origins: list[Origin]) -> None:
    """Does nothing where the cache cannot be written: it only saves time."""
    with contextlib.suppress(OSError):
        with (
            replacing(_folder() / key) as draft,
            zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            archive.writestr("entry", msgspec.msgpack.encode((binary, origins)))
        entries = list(_folder().glob("[0-9a-f]" * 64))
        if len(entries) > MAX_ENTRIES:
            for entry in sorted(entries, key=os.path.getmtime)[: MAX_ENTRIES // 4]:
                entry.unlink()


def _folder() -> Path:
    return cache_folder() / "kernels"
