"""A group of nests as a tunable CPU task."""

from collections.abc import Mapping, Sequence

from adjoint.ir.expr import Tensor, const
from schedules.backend import Backend
from schedules.code.function import FunctionBuilder, PartBuilder
from schedules.code.statements import Allocate, Block, Require, Statement, cell
from schedules.cpu.adoption import with_axes_apart
from schedules.cpu.emit.compiler import llvm_compiler
from schedules.cpu.emit.emitter import CpuEmitter
from schedules.cpu.lowering.blocks import lower_blocks
from schedules.cpu.space import CpuSpace, UndividedSpace
from schedules.frontend.index_checks import message_of
from schedules.fusion.groups import Group
from schedules.fusion.masks.patches import with_needed_zeros
from schedules.fusion.scans.consumers import Breadth
from schedules.fusion.scans.sweep import Sweep
from schedules.fusion.scatter import partitioned
from schedules.machine import Machine
from schedules.space import GroupTask
from schedules.task import Config, Task
from schedules.work import Sizes


class CpuTask(GroupTask):
    def __init__(
        self, group: Group, outputs: tuple[Tensor, ...], machine: Machine, sizes: Sizes
    ) -> None:
        group = with_needed_zeros(group, outputs).coalesced()
        self._machine, self._sizes = machine, sizes
        self._undivided: Group | None = None
        if len(group.nests) == 1 and not isinstance(group, Sweep):
            (whole,) = group.nests
            group = Group.of(partitioned(whole, machine.cores, sizes))
            self._undivided = None if group.nests[0] is whole else Group.of(whole).canonical()
        super().__init__(group.canonical(), group.inputs, outputs, group.summary)

    def make_spaces(self) -> list[CpuSpace]:
        context = self.outputs, self._machine, self._sizes
        undivided = [UndividedSpace(self._undivided, *context)] if self._undivided else []
        return [CpuSpace(self.group, *context), *undivided]

    def adopted(self, config: Config, donor: Task, sizes: Sizes) -> Config:
        if not isinstance(donor, CpuTask) or UndividedSpace.marker in config:
            return config
        ours, theirs = ([len(nest.axes) for nest in task.group.nests] for task in (self, donor))
        if ours == theirs:
            return config
        return with_axes_apart(donor.parse(config)[1], donor.group, self.group, sizes).to_json()

    def lower(self, config: Config) -> Statement:
        space, point = self.parse(config)
        sweep = self.group if isinstance(self.group, Sweep) else None
        return lower_blocks(space.profiles, self.outputs, point, self._machine, sweep)


def _reporting(flags: Mapping[int, Tensor], scratch: Sequence[Tensor], body: Block) -> Block:
    """A call that fails frees nothing more, so the flags are on the stack and outlive the rest."""
    required = [
        Require(cell(flag, const(0)) < 1, "IndexError", message_of(number))
        for number, flag in flags.items()
    ]
    return [Allocate(list(flags.values()), [Allocate(scratch, body), *required], "local")]


BACKEND = Backend(
    workers=lambda machine: machine.cores,
    breadth=lambda machine: Breadth(8 * machine.cores, 64 * machine.cores, splits_sums=True),
    task=CpuTask,
    function=lambda machine, *program: FunctionBuilder(CpuEmitter(), *program),
    compiler=llvm_compiler,
    part=lambda *program: PartBuilder(CpuEmitter(), *program),
    reporting=_reporting,
    skips_tiles=True,
)
