"""Loop structure: fusion, layout, tiling and lowering, from (program, machine, config)."""

from schedules.backend import build
from schedules.frontend.program import Program
from schedules.machine import Machine
from schedules.plan import Plan
from schedules.task import Config, ConfigError, Task

__all__ = ["Config", "ConfigError", "Machine", "Plan", "Program", "Task", "build"]
