"""A compiled module as plain data, for the disk cache and for other processes.

The host code is optimised LLVM IR, so loading it needs no linker or C compiler.
"""

from __future__ import annotations

import re
import struct
from typing import Any

import msgspec

from adjoint.ir.tvm import private
from schedules.cuda.emit import toolchain
from tuner.host.linking import modules_in
from tuner.host.loading import load_ir


class Binary(msgspec.Struct, frozen=True):
    source: str  # one or more modules of LLVM IR for a CPU, CUDA C for a GPU
    launching: str | None = None  # the host's LLVM IR, beside CUDA C
    device: bytes | None = None

    @classmethod
    def of(cls, module: Any) -> Binary:
        if not is_for_gpu(module):
            return cls(source_of(module))
        return cls(source_of(module), str(module.inspect_source("ll")), _device_code(module))

    def load(self) -> Any:
        module, *parts = map(load_ir, modules_in(self.launching or self.source))
        for part in parts:
            module.import_module(part)
        if self.device:
            toolchain.install()
            load_device_code = private.function("load_cuda")
            module.import_module(load_device_code(self.device))
        return module


def is_for_gpu(module: Any) -> bool:
    return any(imported.kind == "cuda" for imported in module.imports)


def source_of(module: Any) -> str:
    if is_for_gpu(module):
        return str(module.imports[0].inspect_source())
    return "".join(_plain(each.inspect_source("ll")) for each in (module, *module.imports))


def _plain(text: str) -> str:
    """Without TVM's debugging notes, which name no source and slow LLVM down."""
    text = re.sub(r"\n    #dbg_.*|\n!llvm.dbg.cu.*", "", text)
    text = re.sub(r",? !dbg !\d+", "", text)
    # TVM names alias sets after addresses in its own heap, which differ in every process.
    numbers: dict[str, int] = {}
    return re.sub(
        r'(?<=!")0x[0-9a-f]+',
        lambda address: f"buffer{numbers.setdefault(address[0], len(numbers))}",
        text,
    )


def _device_code(module: Any) -> bytes:
    """TVM packs imports as an index, then each one's kind and bytes, both prefixed by length."""
    packed: bytes = private.function("packed_imports")(module).numpy().tobytes()
    return packed.partition(struct.pack("<Q", 4) + b"cuda")[2][8:]
