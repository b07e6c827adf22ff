"""The kernels of one program: one for each way in which its arguments lie in memory."""

import functools
import math
import tempfile
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tvm import te

import tuner
from adjoint.ir.stage import Stage, equations_in
from schedules import Program
from tuner.errors import LogWarning
from tuner.files import PathLike
from tuner.pytorch.launcher import on_pytorch_threads
from tuner.pytorch.strides import Layout, Layouts, bases, over_bases
from tuner.runtime.kernel import Kernel

KernelCall = Callable[..., tuple[torch.Tensor, ...]]
Graph = tuple[Sequence[te.Tensor], Sequence[te.Tensor]]
_MOST_LAUNCHES = 4096
_TF32 = "+tf32"
_OUTGROWN = 64  # times the sizes that a kernel was planned for


class Logbook:
    """An operator's log. Without one of the user's, tuning starts a temporary one."""

    def __init__(self, path: PathLike | None) -> None:
        self.path = path
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def for_tuning(self) -> PathLike:
        if self.path is None:
            self._folder = tempfile.TemporaryDirectory()
            self.path = Path(self._folder.name) / "tuning.jsonl"
        return self.path

    def compile(self, graph: Graph, target: str, sizes: Mapping[str, int]) -> Kernel:
        if not self._folder:
            return tuner.compile(*graph, target, log=self.path, sizes=sizes)
        with warnings.catch_warnings(action="ignore", category=LogWarning):
            return tuner.compile(*graph, target, log=self.path, sizes=sizes)


class Kernels:
    """`heads` are the positions of the inputs whose layout is for autograd to choose.

    `planned` are the symbolic sizes to optimise for, if those of the first call will not do.
    """

    def __init__(
        self,
        graph: Graph,
        program: Program,
        heads: Container[int],
        device: torch.device,
        logbook: Logbook,
        planned: Mapping[str, int],
    ) -> None:
        self._graph, self._heads, self._logbook = graph, heads, logbook
        self._target = str(device) if device.type == "cuda" else "llvm"
        dims = {e: (n, d) for n, x in enumerate(program.inputs) for d, e in enumerate(x.shape)}
        self._places = {name: dims[size] for name, size in program.sizes.items()}
        self._planned = {name: planned[name] for name in self._places if name in planned}
        self.compiled: dict[Layouts, Kernel] = {}
        self._launches: dict[object, KernelCall] = {}
        self._threaded: dict[Layouts, Kernel] = {}
        self._heeds_tf32 = device.type == "cuda" and any(
            map(_may_contract, equations_in(program.stages))
        )
        self._aside: tuple[Any, Any, Any] = {}, {}, {}  # those three, for the other setting of TF32

    def _follow_tf32(self) -> None:
        """The kernels of the other setting stay loaded, as a CUDA graph may hold them."""
        if (torch.backends.cuda.matmul.fp32_precision == "tf32") != self._target.endswith(_TF32):
            plain = self._target.removesuffix(_TF32)
            self._target = plain + _TF32 if plain == self._target else plain
            current = self.compiled, self._launches, self._threaded
            (self.compiled, self._launches, self._threaded), self._aside = self._aside, current

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._heeds_tf32:
            self._follow_tf32()
        key: object = tuple(map(torch.Tensor.stride, tensors))
        if self._places:
            key = key, *self.sizes_in(tensors).values()
        if (launch := self._launches.get(key)) is None:
            if len(self._launches) >= _MOST_LAUNCHES:
                self._launches.clear()
            launch = self._launches[key] = self._launch(tensors)
        return launch(*tensors)

    def sizes_in(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        return {name: tensors[n].shape[d] for name, (n, d) in self._places.items()}

    def unload(self) -> None:
        self.compiled.clear()
        self._launches.clear()
        self._threaded.clear()
        self._aside = {}, {}, {}

    def tune(self, tensors: Sequence[torch.Tensor], **options: Any) -> None:
        if self._heeds_tf32:
            self._follow_tf32()
        layouts, self._planned = self._layouts(tensors), self.sizes_in(tensors)
        options |= {"examples": bases(tensors, layouts), "log": self._logbook.for_tuning()}
        graph = over_bases(*self._graph, layouts)
        sizes = _used(self._planned, graph)
        self.compiled[layouts] = tuner.tune(*graph, self._target, sizes=sizes, **options)
        self._launches.clear()
        self._threaded.clear()

    def _layouts(self, tensors: Sequence[torch.Tensor]) -> Layouts:
        """None for a tensor that is contiguous, or that is copied to be so."""
        layouts = map(Layout.of, tensors)
        return tuple(None if self._places and x and not x.suits_any_size else x for x in layouts)

    def _launch(self, tensors: Sequence[torch.Tensor]) -> KernelCall:
        layouts, sizes = self._layouts(tensors), self.sizes_in(tensors)
        self._planned = sizes | self._planned
        if math.prod(sizes.values()) > _OUTGROWN * max(math.prod(self._planned.values()), 1):
            self.unload()
            self._planned = sizes
        # Tuning cannot foresee a strided head. To keep what it won, such a head is copied.
        foreseen = tuple(None if n in self._heads else each for n, each in enumerate(layouts))
        if foreseen != layouts and self._is_tuned(foreseen):
            layouts = foreseen
        # Strides that keep changing, as those of a slice of a growing buffer do, are also copied.
        if layouts not in self.compiled and _pattern(layouts) in map(_pattern, self.compiled):
            layouts = (None,) * len(layouts)
        if layouts not in self.compiled and min(sizes.values(), default=2) < 2:
            layouts = next((known for known in self.compiled if _fit(known, tensors)), layouts)
        if layouts not in self._threaded:
            self._threaded[layouts] = on_pytorch_threads(self._kernel(layouts))
        kernel: KernelCall = (threaded := self._threaded[layouts])
        if not any(layouts):
            return kernel
        kernel = functools.partial(kernel, sizes={n: sizes[n] for n in threaded.signature.sizes})
        return lambda *views: kernel(*bases(views, layouts))

    def _is_tuned(self, layouts: Layouts) -> bool:
        if not self._logbook.path:
            return False
        return any(not origin.fallback for origin in self._kernel(layouts).origins)

    def _kernel(self, layouts: Layouts) -> Kernel:
        if layouts not in self.compiled:
            graph = over_bases(*self._graph, layouts)
            self.compiled[layouts] = self._logbook.compile(
                graph, self._target, _used(self._planned, graph)
            )
        return self.compiled[layouts]


def _used(sizes: Mapping[str, int], graph: Graph) -> dict[str, int]:
    """An expanded tensor may have been the only one to have a size."""
    return {name: sizes[name] for name in Program.from_te(*graph).sizes} if sizes else {}


def _fit(layouts: Layouts, tensors: Sequence[torch.Tensor]) -> bool:
    """With a dimension of 0 or 1, several layouts describe a tensor."""
    return all(not x or x.describes(tensor) for x, tensor in zip(layouts, tensors, strict=True))


def _may_contract(stage: Stage) -> bool:
    return bool(stage.reducer) and stage.values[0].dtype == "float32" and len(stage.reads) > 1


def _pattern(layouts: Layouts) -> list[list[int]]:
    """The order in which each strided tensor's dimensions lie, whatever their steps."""
    return [[d for index in each.indices for d, _ in index] if each else [-1] for each in layouts]
