"""Compiles, tunes, saves and calls kernels.

Names load on first use, so that the command line starts at once and deployment never imports
the search.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tuner.errors import CostWarning, HardwareError, LogError, LogWarning, TuningError

if TYPE_CHECKING:
    from tuner import buffers as buffers
    from tuner import pytorch as pytorch
    from tuner import relax as relax
    from tuner.autograd.training_step import training_step
    from tuner.building.compiler import compile
    from tuner.log.logfile import read_log
    from tuner.reports.exports import export
    from tuner.reports.plots import plot
    from tuner.reports.summaries import summarize
    from tuner.reports.tables import show
    from tuner.runtime.kernel import Kernel, load
    from tuner.search.train_model import train_model
    from tuner.search.tune import tune

__all__ = [
    "CostWarning",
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
    "Kernel": "runtime.kernel",
    "compile": "building.compiler",
    "export": "reports.exports",
    "load": "runtime.kernel",
    "plot": "reports.plots",
    "read_log": "log.logfile",
    "show": "reports.tables",
    "summarize": "reports.summaries",
    "train_model": "search.train_model",
    "training_step": "autograd.training_step",
    "tune": "search.tune",
}


def __getattr__(name: str) -> Any:
    if name in ("buffers", "dynamo", "pytorch", "relax"):
        return importlib.import_module(f"tuner.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tuner.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "dynamo", "pytorch", "relax"]
