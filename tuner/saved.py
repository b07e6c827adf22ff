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
import tvm
from tvm.support import cc

from schedules.cuda import toolchain
from schedules.cuda.devices import architectures, capability
from tuner.files import PathLike, replacing
from tuner.hardware import Requirements
from tuner.host.hooks import hooks_for
from tuner.host.loading import load_library
from tuner.kernel import Code, Kernel, Origin
from tuner.signature import Signature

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


def save(kernel: Kernel, path: PathLike) -> None:
    library = kernel.code.library or _link(kernel.code.module)
    manifest = _Manifest(
        FORMAT,
        kernel.signature,
        kernel.code.requirements,
        kernel.code.symbol,
        kernel.origins,
        len(library),
        zlib.crc32(library),
    )
    with replacing(path) as draft:
        draft.write_bytes(library)
        with zipfile.ZipFile(draft, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("kernel.json", msgspec.json.encode(manifest))
            archive.writestr("source.txt", kernel.source())


def _link(module: Any) -> bytes:
    if cc.get_cc() is None:
        raise OSError("saving a kernel needs a C compiler to link it: install gcc or clang")
    with tempfile.TemporaryDirectory() as folder:
        module.export_library(f"{folder}/kernel.so")
        return Path(folder, "kernel.so").read_bytes()


def load(path: PathLike) -> Kernel:
    """The kernel that `Kernel.save` wrote. It is native code: load only files you trust."""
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
    return Kernel(manifest.signature, code._replace(module=module_of(code)), manifest.origins)


def module_of(code: Code) -> Any:
    assert code.library
    code.requirements.check()
    if not (arch := code.requirements.gpu_arch):
        return load_library(code.library, hooks_for(code.source))
    toolchain.install()  # TVM would compile saved CUDA C with fast math
    with tvm.target.Target({"kind": "cuda", "arch": arch}):
        return load_library(code.library, {})


def _for_a_gpu_here(needs: Requirements, arch: str) -> Requirements:
    """A file made without a GPU holds CUDA C, which also compiles for any later generation."""
    later = (found for found in architectures() if capability(found) >= capability(arch))
    return needs if needs.gpus() else msgspec.structs.replace(needs, gpu_arch=next(later, arch))
