"""The passes that put a program's contractions on tensor cores, in order."""

from collections.abc import Collection, Sequence

from adjoint.ir.expr import Tensor
from adjoint.ir.stage import Flow, Nodes, map_of
from schedules.cuda.gpu import Gpu
from schedules.cuda.tensor.chain import Chain
from schedules.cuda.tensor.planning.chains import planes_in, with_chains
from schedules.cuda.tensor.planning.contractions import as_chain
from schedules.cuda.tensor.planning.exchange import with_sums_exchanged
from schedules.cuda.tensor.planning.feeding import fed, reading_through
from schedules.cuda.tensor.planning.merging import with_followers, with_siblings_joined
from schedules.cuda.tensor.planning.narrowing import with_narrow_results
from schedules.cuda.tensor.planning.packing import Packer
from schedules.cuda.tensor.planning.precision import Halves
from schedules.frontend.program import Program
from schedules.fusion.cleanup import prepared, prune
from schedules.fusion.greedy import each, in_order
from schedules.fusion.pipeline import OwnPasses
from schedules.machine import Machine
from schedules.nests.nest import Nest
from schedules.task import Config
from schedules.work import Sizes

KNOBS = {"tensor_cores": ("chains", "apart", "none")}


class TensorPasses(OwnPasses):
    slab_bytes = 2**28

    def __init__(self, program: Program, machine: Machine, knobs: Config, sizes: Sizes) -> None:
        self._program, self._gpu, self._sizes = program, Gpu.of(machine), sizes
        self._halves, self._use = Halves(program.outputs, self._gpu), knobs["tensor_cores"]
        self._chains = self._use == "chains" and not program.states

    def wants_masks(self) -> bool:
        if not self._chains:
            return False
        self._halves.learn(graph := prepared(self._program))
        return bool(planes_in(graph, self._halves, self._sizes)) and any(
            isinstance(node, Chain) for node in self.on_stages(graph, self._program.outputs)
        )

    def takes(self, nest: Nest) -> bool:
        if self._use == "none" or self._program.states:
            return False
        return bool(as_chain(nest, self._halves, Packer(self._sizes), self._gpu, self._sizes))

    def on_stages(self, graph: Nodes, outputs: Collection[Tensor]) -> Nodes:
        self._halves.learn(graph)
        if not self._chains:
            return graph
        chained = with_chains(graph, outputs, self._halves, self._gpu, self._sizes)
        if chained is graph:
            return graph
        graph = with_siblings_joined(with_sums_exchanged(chained), self._gpu, self._sizes)
        maps = filter(None, map(map_of, graph))
        copies = {stage.outputs[0]: stage for stage in maps if stage.values[0].op == "load"}
        return prune(
            [reading_through(n, copies) if isinstance(n, Chain) else n for n in graph], outputs
        )

    def on_nests(self, flows: Sequence[Flow], outputs: Collection[Tensor]) -> Sequence[Flow]:
        if self._use == "none":
            return flows
        gpu, sizes, packer = self._gpu, self._sizes, Packer(self._sizes)
        self._halves.learn(flows, outputs)
        flows = each(flows, Chain, lambda chain: fed(chain, packer, sizes))
        flows = each(
            flows, Nest, lambda nest: [as_chain(nest, self._halves, packer, gpu, sizes) or nest]
        )
        if not any(isinstance(flow, Chain) for flow in flows):
            return flows
        read = {tensor for flow in flows for tensor in flow.inputs}
        packing = [nest for nest in packer.nests if nest.outputs[0] in read]
        return with_followers(with_narrow_results(in_order([*flows, *packing]), outputs), sizes)
