"""A plan from sizes and fusion knobs as a log holds them."""

from schedules import Machine, Plan, Program
from tuner.log.history import SizeValues
from tuner.log.records import Config


def plan_for(program: Program, machine: Machine, sizes: SizeValues, fusion: Config | None) -> Plan:
    return Plan(program, machine, fusion, dict(zip(program.sizes, sizes, strict=False)) or None)
