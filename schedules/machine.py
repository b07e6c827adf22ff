"""What the schedules need to know about a target."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
from tvm.target import codegen

from adjoint.ir.tvm import private
from schedules.gpus import architectures
from schedules.resources import available_cores

TF32 = "tf32"
"""A key of a CUDA target that is ours, not TVM's: float32 products may keep fewer bits."""

_TYPICAL_CACHES = {1: 32 * 2**10, 2: 512 * 2**10}
_EMITTED = re.compile(
    "s?sse|avx|fma|f16c|bmi|lzcnt|popcnt|movbe|gfni|xop|tbm|egpr|neon|sve|fullfp16|bf16|dotprod"
)
_ARM_FLAGS = {
    "fullfp16": "asimdhp",
    "bf16": "bf16",
    "dotprod": "asimddp",
    "sve": "sve",
    "sve2": "sve2",
}


@dataclass(frozen=True)
class Machine:
    """A resolved target. The sizes describe one core; for CUDA they describe the host."""

    description: str
    cores: int
    cpu_features: frozenset[str]
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    gpu: int = 0  # which of this machine's GPUs; no part of the target

    @staticmethod
    def of(target: str | dict[str, Any] | tvm.target.Target | Machine) -> Machine:
        if isinstance(target, Machine):
            return target
        if isinstance(target, str) and target.startswith("cuda") and target.endswith(f"+{TF32}"):
            plain = Machine.of(target.removesuffix(f"+{TF32}"))
            return replace(Machine.of(plain.target | {TF32: True}), gpu=plain.gpu)
        if target in ("llvm", "cuda"):
            target = {"kind": target}
        if isinstance(target, str) and (numbered := re.fullmatch(r"cuda:([0-9]+)", target)):
            gpu = int(numbered[1])
            return replace(Machine.of({"kind": "cuda", "arch": _arch_of(gpu)}), gpu=gpu)
        if not isinstance(target, dict):
            target = json.loads(str(_parse(target)))
        spec = {key: value for key, value in target.items() if key not in ("keys", "tag", "host")}
        if spec.get("kind") == "llvm":
            if spec.get("mcpu") == "native" or not {"mcpu", "mtriple", "mattr"} & spec.keys():
                spec |= _this_cpu()
            spec.setdefault("num-cores", available_cores())
        elif spec.get("kind") != "cuda":
            raise ValueError(f"the target kind must be 'llvm' or 'cuda', not {spec.get('kind')!r}")
        elif "arch" not in spec:
            spec["arch"] = _arch_of(0)
        if spec["kind"] == "cuda" and spec.pop(TF32, False):
            spec[TF32] = True
        return _describe(json.dumps(spec, sort_keys=True))

    @property
    def target(self) -> dict[str, Any]:
        return dict(json.loads(self.description))

    @property
    def tvm_target(self) -> tvm.target.Target:
        return _parse(_for_tvm(self.target))

    @property
    def kind(self) -> str:
        return "cuda" if self.target["kind"] == "cuda" else "cpu"


def _for_tvm(spec: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if (spec["kind"], key) != ("cuda", TF32)}


def _parse(target: Any) -> tvm.target.Target:
    try:
        return tvm.target.Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{target!r} is not a target: use 'llvm', 'cuda', 'cuda:1' or a dict such as "
            f"{{'kind': 'llvm', 'mcpu': 'haswell'}} ({str(error).strip().splitlines()[-1]})"
        ) from None


def emitted_features(features: Iterable[str]) -> tuple[str, ...]:
    """The extensions that LLVM picks by itself. The others need an intrinsic."""
    return tuple(sorted(filter(_EMITTED.match, features)))


@functools.cache
def absent_features() -> frozenset[str]:
    features = private.function("host_features")()
    absent = {str(name) for name, present in features.items() if not present}
    info = Path("/proc/cpuinfo")
    return frozenset(absent | absent_on_arm(info.read_text() if info.exists() else ""))


def absent_on_arm(cpuinfo: str) -> set[str]:
    """LLVM leaves these out of its report on the host, whether it has them or not."""
    listed = re.search(r"^Features\s*:(.*)", cpuinfo, re.MULTILINE)
    return {name for name, flag in _ARM_FLAGS.items() if listed and flag not in listed[1].split()}


def _this_cpu() -> dict[str, Any]:
    """Its model, less the instructions that a hypervisor hides."""
    model = {"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()}
    promised = _describe(json.dumps(model | {"num-cores": 1})).cpu_features
    hidden = [f"-{name}" for name in emitted_features(promised & absent_features())]
    return model | ({"mattr": hidden} if hidden else {})


def _arch_of(gpu: int) -> str:
    if not (found := architectures()):
        raise RuntimeError(
            "target 'cuda' needs a GPU and the `cuda` extra, and no GPU was found; to compile "
            "without one, name the architecture: {'kind': 'cuda', 'arch': 'sm_90'}"
        )
    if gpu >= len(found):
        raise ValueError(f"there is no cuda:{gpu}: the last GPU here is cuda:{len(found) - 1}")
    return found[gpu]


@functools.cache
def _describe(description: str) -> Machine:
    spec = json.loads(description)
    target = _parse(_for_tvm(spec))
    if spec["kind"] == "cuda":
        return Machine(description, 1, frozenset(), 16, 16, *_TYPICAL_CACHES.values())
    if spec["num-cores"] < 1:
        raise ValueError(f"num-cores must be at least 1, not {spec['num-cores']}")
    if "mcpu" in spec and spec["mcpu"] not in codegen.llvm_get_cpu_archlist(target):
        raise ValueError(f"LLVM knows no CPU named {spec['mcpu']!r} for this target triple")
    features = frozenset(map(str, codegen.llvm_get_cpu_features(target)))
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if features & {"avx512f", "neon"} else 16
    is_host = spec.get("mcpu") == codegen.llvm_get_system_cpu()
    caches = _TYPICAL_CACHES | (_host_caches() if is_host else {})
    return Machine(
        description, spec["num-cores"], features, vector_bytes, registers, caches[1], caches[2]
    )


def _host_caches() -> dict[int, int]:
    return {
        int((cache / "level").read_text()): int(size.read_text().strip().rstrip("K")) * 2**10
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if ((cache := size.parent) / "type").read_text().strip() != "Instruction"
    }
