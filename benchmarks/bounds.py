"""The least time that a step's loops can take, at this machine's measured rates.

Each loop nest of the default plan counts only what changes at every one of its points, as no
schedule can share that, and each element that it reads. The bound is the larger of their sum, and
of moving every argument and result once.
"""

import functools
from collections import Counter

import limits
import numpy as np
from cases import Case
from results import Row
from sides import median_seconds
from tvm import te

import tuner
from adjoint.ir import build
from adjoint.ir.expr import HALVES, Expr, is_float, walk
from schedules import Machine, Plan, Program
from schedules.nests.masks import density, live_points, masks_in
from schedules.nests.nest import Nest
from schedules.space import GroupTask
from schedules.work import POLYNOMIAL, Sizes, op_cost
from tuner.checking.place import Place
from tuner.runtime import hardware

_OTHER_UNITS = 2  # a core may run as many additions and comparisons again beside its products


def describe(case: Case) -> Row:
    """The case's row, with no side measured yet."""
    machine, sizes, step = Machine.of(case.target), Sizes(), Program.from_te(*case.step())
    read, written = (sum(map(sizes.bytes, tensors)) for tensors in (step.inputs, step.outputs))
    fusion = {"tensor_cores": "none"} if machine.kind == "cuda" else {}
    tasks = [task for task in Plan(step, machine, fusion).tasks if isinstance(task, GroupTask)]
    if fusion and case.dtype in HALVES:  # the rate of tensor cores is not measured
        tasks = []
    seconds = Counter[str]()
    for nest in (nest for task in tasks for nest in task.group.nests):
        least, cause = _least_seconds(nest, machine, sizes)
        seconds[cause] += least * (2 if case.dtype == "float64" else 1)
    bandwidth = limits.bandwidth(machine, read + written)
    busiest = seconds.total(), max(seconds, key=seconds.__getitem__, default="")
    return Row(
        group=case.workload.group,
        device=str(hardware.device_name(machine)),
        input_bytes=read,
        output_bytes=written,
        fmas_per_second=limits.fma_rate(machine),
        bytes_per_second=bandwidth,
        limit=max(busiest, ((read + written) / bandwidth, "bandwidth")),
    )


def _least_seconds(nest: Nest, machine: Machine, sizes: Sizes) -> tuple[float, str]:
    """And what sets them. A function such as tanh counts as one exponential."""
    inside = min((_share_inside(read, sizes) for read in nest.reads), default=1.0)
    points = inside * live_points(nest.axes, masks_in(nest.where), sizes)
    rate = limits.fma_rate(machine)
    own = [e for e in walk(nest.values) if e.vars.issuperset(nest.axes) and e.tensors and e.args]
    own = [e for e in own if e.op not in ("load", "neg") and any(is_float(a.dtype) for a in e.args)]
    functions = sum(op_cost(e) >= POLYNOMIAL and e.op != "rsqrt" for e in own)
    products = sum(e.op in ("mul", "div") for e in own)
    additions = sum(e.op in ("add", "sub") for e in own) + sum(bool(w.reducer) for w in nest.writes)
    others = sum(e.op not in ("mul", "div", "add", "sub") for e in own) - functions
    fused = points * products / rate + points * functions / exp_rate(machine)
    issued = points * (max(products, additions) + others) / (_OTHER_UNITS * rate)
    loaded = sum(min(sizes.elements(tensor), points) for tensor in nest.inputs) / rate
    by_units = fused, "exp" if functions / exp_rate(machine) > products / rate else "FMA"
    return max(by_units, (issued, "arithmetic"), (loaded, "loads"))


def _share_inside(read: Expr, sizes: Sizes) -> float:
    """A schedule may skip the points that read padding."""
    return density([c for c in build.conjuncts(build.in_bounds(read)) if not c.tensors], sizes)


@functools.cache
def exp_rate(machine: Machine) -> float:
    """Our own exponentials a second, on operands that stay in the nearest cache."""
    rows, k = 2**20 if machine.kind == "cuda" else 2**10 * machine.cores, te.reduce_axis((0, 1024))
    a, b = te.placeholder((rows,)), te.placeholder((1024,))
    total = te.compute(a.shape, lambda i: te.sum(te.exp(-te.abs(a[i] - b[k])), k))
    kernel, place = tuner.compile([a, b], [total], machine), Place(machine)
    arrays = [place.tiled(np.ones(1, np.float32), (n,)) for n in (rows, 1024)]

    def run() -> None:
        kernel(*arrays)
        if place.gpu:
            place.gpu.sync()

    return rows * 1024 / median_seconds(run, 0.1)
