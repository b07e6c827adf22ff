"""Compiles, tunes, saves and calls kernels.

Names load on first use, so that the command line starts at once and deployment never imports
the search.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tuner.errors import HardwareError, LogError, LogWarning, TuningError

if TYPE_CHECKING:
    from tuner import buffers as buffers
    from tuner import pytorch as pytorch
    from tuner import relax as relax
    from tuner.compiler import compile
    from tuner.exports import export
    from tuner.kernel import Kernel
    from tuner.logfile import read_log
    from tuner.plots import plot
    from tuner.report import show
    from tuner.saved import load
    from tuner.session import tune
    from tuner.steps import training_step
    from tuner.summaries import summarize
    from tuner.training import train_model

__all__ = [
    "HardwareError",
    "Kernel",
    "LogError",
    "LogWarning",
    "TuningError",
    "compile",
    "export",
    "load",
    "plot",
    "read_log",
    "show",
    "summarize",
    "train_model",
    "training_step",
    "tune",
]

_HOMES = {
    "Kernel": "kernel",
    "compile": "compiler",
    "export": "exports",
    "load": "saved",
    "plot": "plots",
    "read_log": "logfile",
    "show": "report",
    "summarize": "summaries",
    "train_model": "training",
    "training_step": "steps",
    "tune": "session",
}


def __getattr__(name: str) -> Any:
    if name in ("buffers", "pytorch", "relax"):
        return importlib.import_module(f"tuner.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tuner.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "pytorch", "relax"]
