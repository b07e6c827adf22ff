"""The machine this process runs on: its name, and what code it can run."""

from __future__ import annotations

import functools
import platform
import re
from pathlib import Path
from typing import Any

import msgspec
import tvm

from schedules.cuda.emit import toolchain
from schedules.gpus import architectures, most_shared_bytes, runs_on
from schedules.machine import Machine, absent_features, emitted_features
from schedules.resources import available_cores
from tuner.errors import HardwareError


class Requirements(msgspec.Struct, frozen=True):
    """What compiled code needs of the machine that runs it."""

    processor: str
    cpu_features: tuple[str, ...] = ()
    gpu_arch: str | None = None
    shared_bytes: int = 0  # in one block

    @classmethod
    def of(cls, machine: Machine, source: str = "") -> Requirements:
        triple = machine.target.get("mtriple") or tvm.target.codegen.llvm_get_system_triple()
        features = emitted_features(machine.cpu_features)
        if machine.kind != "cuda":
            return cls(_processor(triple), features)
        arch = machine.target["arch"]
        return cls(_processor(triple), features, arch, toolchain.shared_bytes(source))

    def gpus(self) -> list[int]:
        """Those of this machine that can run the code."""
        arch = self.gpu_arch
        gpus = enumerate(architectures() if arch else ())
        return [
            n for n, found in gpus if arch and runs_on(arch, found) and not self.lacked_by(found)
        ]

    def lacked_by(self, arch: str) -> str | None:
        """What rules out an architecture, even if the source were compiled for it."""
        too_little = self.shared_bytes > most_shared_bytes(arch)
        return f"{self.shared_bytes} bytes of shared memory for a block" if too_little else None

    def unmet(self, gpu: int | None = None) -> str | None:
        """Why this machine cannot run the code, on `gpu` or else on any, if it cannot."""
        here = _processor(tvm.target.codegen.llvm_get_system_triple())
        if self.processor != here:
            return f"the kernel was compiled for {self.processor}, and this machine is {here}"
        if missing := [name for name in self.cpu_features if name in absent_features()]:
            return f"the kernel needs instructions that this CPU lacks: {', '.join(missing)}"
        if self.gpu_arch is None:
            return None
        if not (found := architectures()):
            return f"the kernel needs a CUDA GPU ({self.gpu_arch}), and none was found"
        if not (usable := self.gpus()) or gpu not in (None, *usable):
            here = found[gpu or 0]
            lacked = f", which lacks {what}" if (what := self.lacked_by(here)) else ""
            return f"the kernel is for {self.gpu_arch}, and cuda:{gpu or 0} is {here}{lacked}"
        return None

    def check(self, gpu: int | None = None) -> None:
        if reason := self.unmet(gpu):
            raise HardwareError(f"{reason}; compile it for this machine")


def _processor(triple: str) -> str:
    return str(triple).partition("-")[0].replace("arm64", "aarch64")


def device_name(machine: Machine) -> str | None:
    """The device here that would run `machine`'s code. Times compare only within one name."""
    if Requirements.of(machine).unmet(machine.gpu):
        return None
    if machine.kind == "cuda":
        gpu = tvm.cuda(machine.gpu)
        return f"{gpu.device_name}, {gpu.multi_processor_count} SMs"
    return f"{_cpu_name()}, {available_cores()} threads"


@functools.cache
def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    brand = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    family: Any = tvm.target.codegen.llvm_get_system_cpu()
    return f"{brand[1].strip() if brand else platform.machine()} ({family})"
