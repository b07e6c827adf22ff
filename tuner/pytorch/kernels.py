"""The kernels of one program: one for each way in which its arguments lie in memory."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from tvm import te

import tuner
from tuner.files import PathLike
from tuner.pytorch.launcher import on_pytorch_threads
from tuner.pytorch.strides import Layout, Layouts, bases, over_bases
from tuner.runtime.kernel import Kernel

KernelCall = Callable[..., tuple[torch.Tensor, ...]]
_MOST_LAUNCHES = 4096


class Kernels:
    """`heads` are the positions of the inputs whose layout is for autograd to choose."""

    def __init__(
        self,
        program: tuple[Sequence[te.Tensor], Sequence[te.Tensor]],
        heads: Container[int],
        target: str,
        log: PathLike | None,
    ) -> None:
        self._program, self._heads, self._target, self._log = program, heads, target, log
        self.compiled: dict[Layouts, Kernel] = {}
        self._launches: dict[tuple[tuple[int, ...], ...], KernelCall] = {}
        self._threaded: dict[Layouts, Kernel] = {}

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        strides = tuple(map(torch.Tensor.stride, tensors))
        if (launch := self._launches.get(strides)) is None:
            if len(self._launches) >= _MOST_LAUNCHES:
                self._launches.clear()
            launch = self._launches[strides] = self._launch(tensors)
        return launch(*tensors)

    def unload(self) -> None:
        self.compiled.clear()
        self._launches.clear()
        self._threaded.clear()

    def tune(self, tensors: Sequence[torch.Tensor], **options: Any) -> None:
        layouts = tuple(map(Layout.of, tensors))
        options |= {"examples": bases(tensors, layouts), "log": self._log}
        program = over_bases(*self._program, layouts)
        self.compiled[layouts] = tuner.tune(*program, self._target, **options)
        self._launches.clear()
        self._threaded.clear()

    def _launch(self, tensors: Sequence[torch.Tensor]) -> KernelCall:
        layouts = tuple(map(Layout.of, tensors))
        # Tuning cannot foresee a strided head. To keep what it won, such a head is copied.
        foreseen = tuple(None if n in self._heads else each for n, each in enumerate(layouts))
        if foreseen != layouts and self._is_tuned(foreseen):
            layouts = foreseen
        # Strides that keep changing, as those of a slice of a growing buffer do, are also copied.
        if layouts not in self.compiled and _pattern(layouts) in map(_pattern, self.compiled):
            layouts = (None,) * len(layouts)
        if layouts not in self._threaded:
            self._threaded[layouts] = on_pytorch_threads(self._kernel(layouts))
        kernel = self._threaded[layouts]
        return (lambda *views: kernel(*bases(views, layouts))) if any(layouts) else kernel

    def _is_tuned(self, layouts: Layouts) -> bool:
        if not self._log and layouts not in self.compiled:
            return False
        return any(not origin.fallback for origin in self._kernel(layouts).origins)

    def _kernel(self, layouts: Layouts) -> Kernel:
        if layouts not in self.compiled:
            program = over_bases(*self._program, layouts)
            self.compiled[layouts] = tuner.compile(*program, self._target, log=self._log)
        return self.compiled[layouts]


def _pattern(layouts: Layouts) -> list[list[int]]:
    """The order in which each strided tensor's dimensions lie, whatever their steps."""
    return [[d for index in each.indices for d, _ in index] if each else [-1] for each in layouts]
