"""`tune`: checks its arguments, opens the log and the workers, and starts a run."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvm import te

from schedules import Machine, Program
from schedules.resources import available_bytes, available_cores
from tuner.building.compiler import kernel_for, sizes_of, warn_of_cost
from tuner.files import PathLike
from tuner.log import logfile, program_text
from tuner.log.history import SizeValues
from tuner.log.records import Record
from tuner.runtime import hardware
from tuner.runtime.arrays import to_numpy
from tuner.runtime.kernel import Kernel
from tuner.runtime.provenance import Outcome
from tuner.runtime.signature import Signature
from tuner.search.budget import DEFAULT_TRIALS, Budget
from tuner.search.run import Run
from tuner.workers.messages import Job
from tuner.workers.pool import Pool, local_seats

_MAX_WORKERS = 8


def tune(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    target: Any = "llvm",
    *,
    trials: int | None = None,
    seconds: float | None = None,
    log: PathLike | None = None,
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
    examples: Sequence[Any] | None = None,
    workers: int | None = None,
    cluster: Any = None,
    timeout: float = 60.0,
    explore: float = 0.0,
    progress: Callable[[Outcome], None] | None = None,
) -> Kernel:
    """Searches for the fastest schedule, appends each trial to `log`, and returns the best kernel.

    The search ends after `trials` new measurements or `seconds`, whichever comes first; with
    neither, after 64 trials. docs/tuning.md describes the other arguments.
    """
    start = time.monotonic()
    for name, value, least in ("trials", trials, 0), ("workers", workers, 1), ("seed", seed, 0):
        if value is not None and (not isinstance(value, int) or value < least):
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    for name, limit in ("seconds", seconds), ("timeout", timeout):
        if limit is not None and not 0 < limit < math.inf:
            raise ValueError(f"{name} must be a positive number, not {limit!r}")
    if not 0 <= explore <= 1:
        raise ValueError(f"explore must lie between 0 and 1, not {explore!r}")
    if trials is None and seconds is None:
        trials = DEFAULT_TRIALS
    inputs, outputs = ([t] if isinstance(t, te.Tensor) else list(t) for t in (inputs, outputs))
    program = Program.from_te(inputs, outputs)
    arrays, at = _bind(program, examples, sizes)
    warn_of_cost(program, at)
    path = None if log is None else Path(log).absolute()
    records: list[Record] = []
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
        records = logfile.read_log(path)
    target = target if isinstance(target, str | dict) else Machine.of(target).target
    job = Job(
        program_text.dump(inputs, outputs), target, at, seed, arrays, timeout, cluster is not None
    )
    budget = Budget(start, start + (seconds or math.inf), math.inf if trials is None else trials)
    with _workers(job, program, workers, cluster, budget) as (pool, machine, device):
        run = Run(job, program, machine, device, pool, path, records, budget, progress)
        choice = run.find_best(explore)
    kernel = kernel_for(program, machine, choice)
    kernel.tuning = run.report(finished=True)
    return kernel


def _bind(
    program: Program, examples: Sequence[Any] | None, sizes: Mapping[str, int] | None
) -> tuple[list[Any] | None, SizeValues]:
    if examples is None:
        return None, sizes_of(program, sizes or {})
    signature = Signature.of(program)
    if len(examples) != len(signature.inputs):
        raise TypeError(f"examples needs {len(signature.inputs)} arrays, not {len(examples)}")
    arrays = [
        to_numpy(example, parameter.dtype, signature.label(position))
        for position, (example, parameter) in enumerate(
            zip(examples, signature.inputs, strict=True)
        )
    ]
    return arrays, sizes_of(
        program, signature.bind([(a.shape, a.dtype.name) for a in arrays], sizes)
    )


@contextlib.contextmanager
def _workers(
    job: Job, program: Program, count: int | None, cluster: Any, budget: Budget
) -> Iterator[tuple[Pool, Machine, str]]:
    if cluster is not None:
        from tuner.workers.cluster import connect

        with connect(cluster, job, budget.left()) as (pool, found):
            yield pool, Machine.of(found.target), found.device
        return
    machine = Machine.of(job.target)
    hardware.Requirements.of(machine).check(machine.gpu)
    on_gpu = machine.kind == "cuda"
    if count is None:
        signature, sizes = Signature.of(program), dict(zip(program.sizes, job.sizes, strict=True))
        elements = sum(math.prod(p.shape_at(sizes)) for p in signature.inputs + signature.outputs)
        # A CPU's workers each keep several copies of the data.
        fitting = available_bytes() // (64 * elements * (not on_gpu) + 2**29)
        count = int(max(min(available_cores(), _MAX_WORKERS, fitting, budget.trials), 1))
    with contextlib.closing(Pool(local_seats(job, count, on_gpu))) as pool:
        yield pool, machine, str(hardware.device_name(machine))
