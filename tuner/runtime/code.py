"""Compiled code, and what it needs to run."""

from typing import Any, NamedTuple

import tvm

from schedules.cuda.emit import toolchain
from tuner.host.hooks import Launcher, hooks_for, own_threads
from tuner.host.loading import load_library
from tuner.runtime import hardware


class Code(NamedTuple):
    module: Any  # TVM's runtime module
    source: str
    requirements: hardware.Requirements
    symbol: str
    library: bytes | None = None  # the file that it was loaded from
    gpu: int = 0  # the one that it was planned for
    launcher: Launcher = own_threads

    def with_library_loaded(self) -> "Code":
        assert self.library
        self.requirements.check()
        if not (arch := self.requirements.gpu_arch):
            return self._replace(module=load_library(self.library, hooks_for(self.source)))
        toolchain.install()  # TVM would compile saved CUDA C with fast math
        with tvm.target.Target({"kind": "cuda", "arch": arch}):
            return self._replace(module=load_library(self.library, {}))
