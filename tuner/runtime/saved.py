"""Saved kernels: a shared library that TVM loads as it is, with a zip archive appended.

The archive describes the library, so `load` can refuse it without running any of its code.
"""

import io
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec
from tvm.support import cc

from schedules.gpus import architectures, capability
from tuner.files import PathLike, replacing
from tuner.runtime.code import Code
from tuner.runtime.hardware import Requirements
from tuner.runtime.provenance import Origin
from tuner.runtime.signature import Signature

FORMAT = 1
DAMAGED_ARCHIVE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    ValueError,
    OverflowError,
    TypeError,
    msgspec.DecodeError,
)
"""What zipfile raises depends on which of its fields is wrong."""


class _Manifest(msgspec.Struct):
    format: int
    signature: Signature
    requirements: Requirements
    symbol: str
    origins: tuple[Origin, ...]
    library_size: int
    library_crc: int


def write(path: PathLike, signature: Signature, code: Code, origins: tuple[Origin, ...]) -> None:
    library = code.library or _link(code.module)
    size, crc = len(library), zlib.crc32(library)
    manifest = _Manifest(FORMAT, signature, code.requirements, code.symbol, origins, size, crc)
    with replacing(path) as draft:
        draft.write_bytes(library)
        with zipfile.ZipFile(draft, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("kernel.json", msgspec.json.encode(manifest))
            archive.writestr("source.txt", code.source)


def _link(module: Any) -> bytes:
    if cc.get_cc() is None:
        raise OSError("saving a kernel needs a C compiler to link it: install gcc or clang")
    with tempfile.TemporaryDirectory() as folder:
        module.export_library(f"{folder}/kernel.so")
        return Path(folder, "kernel.so").read_bytes()


def read(path: PathLike) -> tuple[Signature, Code, tuple[Origin, ...]]:
    content = Path(path).read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            text, source = archive.read("kernel.json"), archive.read("source.txt").decode()
        version = msgspec.json.decode(text)["format"]
        manifest = msgspec.json.decode(text, type=_Manifest) if version == FORMAT else None
    except DAMAGED_ARCHIVE as error:
        raise ValueError(f"{path} is not a kernel saved by te-adjoint, or is cut short") from error
    if manifest is None:
        raise ValueError(f"{path} has kernel format {version}: upgrade te-adjoint to load it")
    library = content[: manifest.library_size]
    if zlib.crc32(library) != manifest.library_crc:
        raise ValueError(f"{path} is damaged: its checksum does not match")
    needs = manifest.requirements
    if needs.gpu_arch and source.encode() in library:
        needs = _for_a_gpu_here(needs, needs.gpu_arch)
    code = Code(None, source, needs, manifest.symbol, library)
    return manifest.signature, code.with_library_loaded(), manifest.origins


def _for_a_gpu_here(needs: Requirements, arch: str) -> Requirements:
    """A file made without a GPU holds CUDA C, which also compiles for later generations."""
    later = (found for found in architectures() if capability(found) >= capability(arch))
    able = next((found for found in later if not needs.lacked_by(found)), arch)
    return needs if needs.gpus() else msgspec.structs.replace(needs, gpu_arch=able)
