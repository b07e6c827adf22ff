"""What a kind of target supplies to a plan."""

import importlib
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir

from adjoint.ir.expr import Expr, Tensor
from adjoint.ir.stage import Opaque
from schedules.code.function import FunctionBuilder
from schedules.code.statements import Block, Statement
from schedules.fingerprint import fingerprint
from schedules.frontend.program import Program
from schedules.fusion.groups import Group
from schedules.fusion.pipeline import OwnPasses
from schedules.fusion.scans.consumers import Breadth
from schedules.machine import Machine
from schedules.task import Config, Task
from schedules.work import Sizes


@dataclass(frozen=True)
class Backend:
    workers: Callable[[Machine], int]
    """How many independent blocks keep the machine busy."""
    breadth: Callable[[Machine], Breadth]
    task: Callable[[Group, tuple[Tensor, ...], Machine, Sizes], Task]
    """The task for a group, given the outputs that are needed outside it."""
    function: Callable[[Machine, Sequence[Tensor], Sequence[Expr], Block], FunctionBuilder]
    """The TIR for a loop program, given its tensor and scalar parameters."""
    compiler: Callable[[tvm.IRModule, Machine], Callable[[], Any]]
    """Prepares a module. The call that it gives builds it, and may run on another thread."""
    reporting: Callable[[Mapping[int, Tensor], Sequence[Tensor], Block], Block]
    """Gives a body its scratch and the flags of its checks, and tells of any flag that it set."""
    regroup: Callable[[Group, Machine, Sizes], Sequence[Group]] = lambda group, *_: [group]
    """Cuts a group into those that the target runs as one task each."""
    part: Callable[[Sequence[Tensor], Sequence[Expr], Block], FunctionBuilder] | None = None
    """The TIR of a function that the entry point can `Call`, if the target has such."""
    passes: Callable[[Program, Machine, Config, Sizes], OwnPasses] = lambda *_: OwnPasses()
    knobs: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The fusion knobs of those passes."""
    skips_tiles: bool = False
    """Whether any nest with a mask, a map too, leaves out the tiles that it rules out."""
    fusion: Mapping[str, object] = field(default_factory=dict)
    """The fusion knobs whose best choice on this target is not the first."""


def backend_for(machine: Machine) -> Backend:
    backend: Backend = importlib.import_module(f"schedules.{machine.kind}.task").BACKEND
    return backend


def build(scheduled: s_tir.Schedule | tvm.IRModule, machine: Machine) -> Any:
    """A runtime module whose "main" is the scheduled function."""
    module = scheduled.mod if isinstance(scheduled, s_tir.Schedule) else scheduled
    return backend_for(machine).compiler(module, machine)()


class OpaqueTask(Task):
    """An extern operator, run as it was written. It has no knobs."""

    summary = "extern"

    def __init__(self, stage: Opaque) -> None:
        self._stage = stage
        self.inputs, self.outputs = tuple(dict.fromkeys(stage.inputs)), stage.outputs
        body = tvm_ffi.structural_hash(stage.op, map_free_vars=True)
        self.key = fingerprint([stage.inputs, stage.outputs, body])

    def default(self) -> Config:
        return {}

    def sample(self, rng: random.Random) -> Config:
        return {}

    def mutate(self, config: Config, rng: random.Random) -> Config:
        return {}

    def estimate(self, config: Config) -> float:
        return 1e-9 * max(sum(map(Sizes().elements, self.inputs + self.outputs)), 1)

    def features(self, config: Config) -> dict[str, float]:
        return {}

    def lower(self, config: Config) -> Statement:
        return self._stage
