"""From a program and a choice of configs to a kernel, through the disk cache."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import tvm

from schedules import Machine, Plan, Program, build
from schedules.fingerprint import fingerprint
from schedules.fusion.excess import costly_stages
from schedules.parts import build_in_parts
from schedules.task import ConfigError, Task
from schedules.work import Sizes
from tuner.building import cache
from tuner.building.nearest import borrowed_choice
from tuner.building.plans import plan_for
from tuner.errors import CostWarning, LogWarning
from tuner.log.history import Choice, History, SizeValues
from tuner.log.logfile import Index, Logs, paths_of
from tuner.log.records import Config
from tuner.runtime.binary import Binary, source_of
from tuner.runtime.code import Code
from tuner.runtime.hardware import Requirements, device_name
from tuner.runtime.kernel import Kernel
from tuner.runtime.provenance import Origin
from tuner.runtime.signature import Signature

_NO_LOG = "no log was given"


def compile(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    target: Any = "llvm",
    *,
    log: Logs | None = None,
    sizes: Mapping[str, int] | None = None,
    device: str | None = None,
    symbol: str = "main",
) -> Kernel:
    """Builds a kernel without searching: the best configs in `log`, else the defaults.

    `sizes` are the symbolic sizes to optimise for; the kernel still serves all sizes.
    `device` takes the records of a device named in the log, when compiling for another machine.
    `symbol` names the compiled function, for linking several kernels into one library.
    """
    if not (symbol.isidentifier() and symbol.isascii()):
        raise ValueError(f"symbol must be a C identifier, not {symbol!r}")
    program, machine = Program.from_te(inputs, outputs), Machine.of(target)
    wanted = sizes_of(program, sizes) if sizes else None
    warn_of_cost(program, wanted or ())
    if log is None:
        return kernel_for(program, machine, Choice(wanted or ()), symbol)
    paths = paths_of(log)
    present = [path for path in paths if path.exists()]
    index, device = Index(present), device or device_name(machine)
    history = History(index.records(program.key), machine.target, device)
    if present and not history.best_step(program.key, wanted):
        # Other programs may have kernels in common with this one.
        plan = plan_for(program, machine, history.choice(program.key, wanted).sizes, None)
        records = index.records(program.key, {task.key for task in plan.tasks})
        history = History(records, machine.target, device)
    choice, nearest = history.choice(program.key, wanted), None
    if present and not history.best_step(program.key, wanted):
        own = {task.key for task in plan.tasks}.intersection(choice.configs)
        if not own and (found := borrowed_choice(program, machine, choice.sizes, index, device)):
            choice, nearest = found
    kernel = kernel_for(program, machine, choice, symbol)

    def explained(origin: Origin) -> Origin:
        if origin.fallback != _NO_LOG:
            return msgspec.structs.replace(origin, nearest=None if origin.fallback else nearest)
        if nearest:
            why = f"the config for the log's nearest shapes ({nearest}) does not suit it"
            return msgspec.structs.replace(origin, fallback=why)
        why = (
            history.why_nothing_for(program.key, origin.kernel, choice.sizes)
            if present
            else "the log does not exist"
        )
        return msgspec.structs.replace(origin, fallback=why)

    kernel.origins = tuple(map(explained, kernel.origins))
    if not nearest and (missed := [origin for origin in kernel.origins if origin.fallback]):
        warnings.warn(
            f"{', '.join(map(str, paths))}: {len(missed)} of {len(kernel.origins)} kernels are not "
            f"tuned (see kernel.origins). {missed[0]}",
            LogWarning,
            stacklevel=2,
        )
    return kernel


def warn_of_cost(program: Program, sizes: SizeValues) -> None:
    known = Sizes(dict(zip(program.sizes.values(), sizes, strict=False)))
    for name, ratio in costly_stages(program, known).items():
        warnings.warn(
            f"the gradient stage {name!r} takes about {ratio:.0f} times the work of the others, "
            "as it combines the other terms again for each term. Write the reduction with sums, "
            "products, maxima or a scan, or give its gradient with override=",
            CostWarning,
            stacklevel=3,
        )


def sizes_of(program: Program, sizes: Mapping[str, int]) -> SizeValues:
    """The user's sizes in the program's order, which is how logs hold them."""
    return tuple(map(Signature.of(program).bind([], sizes).__getitem__, program.sizes))


def resolve(program: Program, machine: Machine, choice: Choice) -> tuple[Plan, list[Origin]]:
    """The plan and each kernel's config, with defaults in place of what no longer applies."""
    plan = _plan(program, machine, choice)
    tasks = {task.key: task for task in plan.tasks}
    return plan, [_origin(task, choice.configs.get(key)) for key, task in tasks.items()]


def _plan(program: Program, machine: Machine, choice: Choice) -> Plan:
    try:
        return plan_for(program, machine, choice.sizes, choice.fusion)
    except ConfigError:
        return plan_for(program, machine, choice.sizes, None)


def _origin(task: Task, config: Config | None) -> Origin:
    if config is None:
        return Origin(task.key, task.summary, task.default(), _NO_LOG)
    try:
        task.estimate(config)
    except ConfigError as error:
        return Origin(
            task.key, task.summary, task.default(), f"its logged config is stale ({error})"
        )
    return Origin(task.key, task.summary, config, None)


def configs_of(origins: Sequence[Origin]) -> dict[str, Config]:
    return {origin.kernel: origin.config for origin in origins}


def kernel_for(program: Program, machine: Machine, choice: Choice, symbol: str = "main") -> Kernel:
    requirements = Requirements.of(machine)
    if requirements.gpu_arch and requirements.unmet():  # TVM could not load device code back
        module, origins = _built(program, machine, choice, symbol)
        source = source_of(module)
    else:
        binary, origins, module = binary_for(program, machine, choice, symbol)
        module, source = binary.load() if module is None else module, binary.source
    code = Code(module, source, Requirements.of(machine, source), symbol, gpu=machine.gpu)
    return Kernel(Signature.of(program), code, origins)


def binary_for(
    program: Program, machine: Machine, choice: Choice, symbol: str = "main"
) -> tuple[Binary, list[Origin], Any]:
    """The last is the module, if it had to be built."""
    checks = fingerprint([(c.strays, c.possible) for c in program.checks if program.raises])
    key = cache.key_of(program.key, checks, program.raises, machine.target, choice, symbol)
    if entry := cache.fetch(key):
        return *entry, None
    module, origins = _built(program, machine, choice, symbol)
    cache.store(key, binary := Binary.of(module), origins)
    return binary, origins, module


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Building makes millions of objects, which Python would keep searching for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def _built(
    program: Program, machine: Machine, choice: Choice, symbol: str
) -> tuple[Any, list[Origin]]:
    plan, origins = _plan(program, machine, choice), dict[str, Origin]()

    def config_of(task: Task) -> Config:
        if task.key not in origins:
            origins[task.key] = _origin(task, choice.configs.get(task.key))
        return origins[task.key].config

    if symbol == "main":
        module = build_in_parts(plan, config_of)
    else:  # it is meant for another's linker, which takes one module
        body = plan.lower_with(lambda task: task.lower(config_of(task)))
        function = plan.function(body).schedule().mod["main"].with_attr("global_symbol", symbol)
        module = build(tvm.IRModule({symbol: function}), machine)
    return module, [origins[key] for key in dict.fromkeys(task.key for task in plan.tasks)]
