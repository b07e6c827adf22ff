"""Times one side on one case. A side is one of ours, or a peer."""

import contextlib
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import memory
import reference
import torch
import torch_forms
from cases import Case
from reference import Problem
from results import PEERS, Measurement
from torch_gpu import Flex
from torch_scans import Looped

import tuner

Step = Callable[[], Sequence[Any]]
"""Gives the output and the gradients, once they are computed."""


_SECONDS = {"cpu": 0.5, "cuda": 0.1}  # of timing, for each form


class Contender(NamedTuple):
    step: Step
    peak_bytes: Callable[[], int]
    note: str = ""


def measure(side: str, case: Case) -> Measurement:
    """The side's fastest form among those that give the right values."""
    problem = reference.load(case)
    best, complaints = Measurement(), []
    for number, contender in enumerate(_contenders(side, case, problem), 1):
        try:
            error = reference.error(list(map(_to_torch, contender.step())), problem.answers)
        except torch.OutOfMemoryError:
            complaints.append(f"form {number} runs out of memory")
            continue
        rounds_every_step = side in PEERS and case.dtype == "bfloat16" and error < math.inf
        if not rounds_every_step and not reference.is_close_enough(case, problem, error):
            complaints.append(f"form {number} gives wrong values (error {error:.1e})")
        elif (seconds := median_seconds(contender.step, _SECONDS[case.device])) < (
            best.seconds or math.inf
        ):
            best = Measurement(seconds, contender.peak_bytes(), error, contender.note)
    best.note = "; ".join(filter(None, [best.note, *complaints]))
    return best


def rehearse(side: str, case: Case) -> None:
    """Compiles the side's forms into their caches on disk. Several of these may run at once."""
    os.environ["TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE"] = "0"  # choices made on a busy device
    for contender in _contenders(side, case, Problem(*reference.draw(case), [])):
        with contextlib.suppress(torch.OutOfMemoryError):
            contender.step()


def median_seconds(run: Callable[[], object], seconds: float = 0.5) -> float:
    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    warm = time.perf_counter() + seconds / 5
    while timed() and time.perf_counter() < warm:
        pass
    end, times = time.perf_counter() + seconds, [timed() for _ in range(5)]
    while time.perf_counter() < end:
        times.append(timed())
    return statistics.median(times)


def leaves(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]


def _contenders(side: str, case: Case, problem: Problem) -> Iterator[Contender]:
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    if side == "jax":
        import jax_forms
        import jax_scans
        import jax_sparse
        from fresh import FRESH_FORMS, jax_library

        single = {name: [form] for name, form in jax_forms.FORMS.items()}
        single[case.name] = single.get(case.name) or [
            functools.partial(form, jax_library) for form in FRESH_FORMS.get(case.name, ())
        ]
        for form in (single | jax_scans.FORMS | jax_sparse.FORMS)[case.name]:
            yield _jax(form, case, problem)
    elif side in PEERS:
        for form in torch_forms.forms_for(case.name, case.device, side):
            torch.compiler.reset()
            if side == "compile":
                compiles_itself = isinstance(form, Looped | Flex)
                form = form.compiled() if compiles_itself else torch.compile(form, dynamic=False)
            yield _autograd(form, case, problem, ours=False)
    elif side == "untuned" or case.best_log.exists():
        yield _ours(case, problem, case.best_log if side == "tuned" else None)


def _ours(case: Case, problem: Problem, log: Path | None) -> Contender:
    if case.through == "pytorch":
        operator = tuner.pytorch.op(case.workload.forward, log=log)
        contender = _autograd(operator, case, problem, ours=True)
        contender.step()
        kernels = operator.kernels
    else:
        # Cards of one architecture differ little, and there may be no time to tune on each.
        tuned_on = tuner.read_log(log)[-1].device if log and case.device == "cuda" else None
        kernels = [tuner.compile(*case.step(), case.target, log=log, device=tuned_on)]
        arrays = [*problem.inputs, problem.head]
        as_they_are = case.device == "cuda" or case.dtype == "bfloat16"
        given = arrays if as_they_are else [tensor.numpy() for tensor in arrays]
        contender = _on(case.device, functools.partial(kernels[0], *given), ours=True)
    origins = [origin for kernel in kernels for origin in kernel.origins]
    if log and (missed := [origin.fallback for origin in origins if origin.fallback]):
        note = f"{len(missed)} of {len(origins)} kernels have their defaults, as {missed[0]}"
        return contender._replace(note=note)
    return contender


def _autograd(function: torch_forms.Form, case: Case, problem: Problem, ours: bool) -> Contender:
    inputs, head = leaves(problem.inputs), problem.head
    floats = [tensor for tensor in inputs if tensor.requires_grad]

    def step() -> Sequence[Any]:
        output = function(*inputs)
        return output, *torch.autograd.grad(output, floats, head)

    return _on(case.device, step, ours)


def _jax(form: Callable[..., Any], case: Case, problem: Problem) -> Contender:
    import jax

    if case.dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")  # type: ignore[no-untyped-call]
    jax.config.update("jax_enable_x64", case.dtype == "float64")  # type: ignore[no-untyped-call]
    floats = [jax.dlpack.from_dlpack(x) for x in problem.inputs if x.is_floating_point()]
    ids = [jax.dlpack.from_dlpack(x.int()) for x in problem.inputs if not x.is_floating_point()]

    def step(floats: list[Any], ids: list[Any], head: Any) -> Sequence[Any]:
        output, pull = jax.vjp(lambda *xs: form(*xs, *ids), *floats)
        return output, *pull(head)

    args, jitted = (floats, ids, jax.dlpack.from_dlpack(problem.head)), jax.jit(step)
    plan: Any = jitted.lower(*args).compile().memory_analysis()
    wait: Callable[[Any], Sequence[Any]] = jax.block_until_ready
    return Contender(
        lambda: wait(jitted(*args)), lambda: plan.output_size_in_bytes + plan.temp_size_in_bytes
    )


def _on(device: str, step: Step, ours: bool) -> Contender:
    def waited() -> Sequence[Any]:
        results = step()
        torch.cuda.synchronize()
        return results

    if device == "cuda":
        return Contender(waited, functools.partial(memory.gpu_peak, waited))
    return Contender(step, functools.partial(memory.pooled_peak if ours else memory.peak, step))


def _to_torch(array: Any) -> torch.Tensor:
    return array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
