"""Measures this machine's rate of multiply-adds, and its bandwidth."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from sides import median_seconds
from tvm import s_tir, te, tirx

from schedules import Machine
from tuner.checking.place import Place
from tuner.host.hooks import hooked

_BLOCK = 1024


@functools.cache
def fma_rate(machine: Machine) -> float:
    """float32 multiply-adds a second, on an outer product that never leaves the registers."""
    on_gpu = machine.kind == "cuda"
    side = 4 if on_gpu or machine.vector_registers > 16 else 3
    lanes = 1 if on_gpu else machine.vector_bytes // 4
    width = side * lanes
    tiles, k = (2**20 if on_gpu else 64 * machine.cores), te.reduce_axis((0, 2**14), "k")
    p, q = te.placeholder((tiles, side)), te.placeholder((tiles, width))
    y = te.compute((tiles, side, width), lambda t, i, j: te.sum(p[t, i] * q[t, j], k), name="y")
    schedule = s_tir.Schedule(te.create_prim_func([p, q, y]))
    block = schedule.get_sblock("y")
    tile, row, column, repeat = schedule.get_loops(block)
    schedule.reorder(repeat, row, column)
    stored = schedule.cache_write(block, 0, "local")
    schedule.reverse_compute_at(stored, tile)
    schedule.unroll(row)
    for each in block, stored:
        vector, lane = schedule.split(schedule.get_loops(each)[-1], [side, lanes])
        schedule.unroll(vector)
        schedule.vectorize(lane)
    _spread(schedule, tile, machine)
    schedule.decompose_reduction(block, repeat)
    shapes = [(tiles, side), (tiles, width), (tiles, side, width)]
    return float(
        math.prod(shapes[2]) * 2**14 / _seconds(_build(schedule, machine), shapes, machine)
    )


def bandwidth(machine: Machine, footprint: int) -> float:
    """Bytes a second of z = x + y over as much memory as the step's, so caches help both alike."""
    shape = max(footprint // (12 * _BLOCK), 1), _BLOCK
    return 12 * math.prod(shape) / _seconds(_addition(machine), [shape] * 3, machine)


@functools.cache
def _addition(machine: Machine) -> Any:
    shape = te.var("rows", "int64"), _BLOCK
    x, y = te.placeholder(shape), te.placeholder(shape)
    z = te.compute(shape, lambda i, j: x[i, j] + y[i, j], name="z")
    schedule = s_tir.Schedule(te.create_prim_func([x, y, z]))
    row, column = schedule.get_loops(schedule.get_sblock("z"))
    vector, lane = schedule.split(column, [None, machine.vector_bytes // 4])
    schedule.vectorize(lane)
    if machine.kind == "cuda":
        schedule.bind(row, "blockIdx.x")
        schedule.bind(vector, "threadIdx.x")
    else:
        schedule.parallel(row)
    return _build(schedule, machine)


def _spread(schedule: s_tir.Schedule, loop: Any, machine: Machine) -> None:
    if machine.kind == "cpu":
        schedule.parallel(loop)
        return
    block, thread = schedule.split(loop, [None, 256])
    schedule.bind(block, "blockIdx.x")
    schedule.bind(thread, "threadIdx.x")


def _build(schedule: s_tir.Schedule, machine: Machine) -> Any:
    module = tirx.build(schedule.mod, machine.tvm_target)
    return module if module.imports else hooked(module, module.inspect_source("ll"))


def _seconds(module: Any, shapes: Sequence[tuple[int, ...]], machine: Machine) -> float:
    device, function = tvm.device(machine.kind), module["main"]
    arrays = [Place(machine).tiled(np.ones(1, np.float32), shape) for shape in shapes]
    if machine.kind == "cpu":  # this code assumes TVM's alignment
        arrays = list(map(tvm.runtime.tensor, arrays))
    run: Callable[[], object] = lambda: (function(*arrays), device.sync())  # noqa: E731
    return median_seconds(run, 0.15 if machine.kind == "cpu" else 0.02)
