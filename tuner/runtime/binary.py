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
from tuner.host.loading import load_ir


class Binary(msgspec.Struct, frozen=True):
    source: str  # LLVM IR for a CPU, CUDA C for a GPU
    launching: str | None = None  # the host's LLVM IR, beside CUDA C
    device: bytes | None = None

    @classmethod
    def of(cls, module: Any) -> Binary:
        if not module.imports:
            return cls(source_of(module))
        return cls(source_of(module), str(module.inspect_source("ll")), _device_code(module))

    def load(self) -> Any:
        module = load_ir(self.launching or self.source)
        if self.device:
            toolchain.install()
            load_device_code = private.function("load_cuda")
            module.import_module(load_device_code(self.device))
        return module


def source_of(module: Any) -> str:
    if module.imports:
        return str(module.imports[0].inspect_source())
    # TVM names alias sets after addresses in its own heap, which differ in every process.
    numbers: dict[str, int] = {}
    return re.sub(
        r'(?<=!")0x[0-9a-f]+',
        lambda address: f"buffer{numbers.setdefault(address[0], len(numbers))}",
        module.inspect_source("ll"),
    )


def _device_code(module: Any) -> bytes:
    """TVM packs imports as an index, then each one's kind and bytes, both prefixed by length."""
    packed: bytes = private.function("packed_imports")(module).numpy().tobytes()
    return packed.partition(struct.pack("<Q", 4) + b"cuda")[2][8:]
