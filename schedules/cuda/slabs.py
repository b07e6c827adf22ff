"""Kernels that the host launches once for each slab, as one task."""

import random
from collections.abc import Sequence

from adjoint.ir.expr import Tensor
from schedules.code.statements import Allocate, Loop, Statement
from schedules.cuda.emit.statements import Alias
from schedules.fingerprint import fingerprint
from schedules.fusion.slabs import Slabs
from schedules.learned import Term
from schedules.task import Config, ConfigError, Task
from schedules.work import Sizes

_KERNELS = "kernels"


class SlabsTask(Task):
    """Its config lists one for each of its `tasks`."""

    def __init__(
        self, slabs: Slabs, tasks: Sequence[Task], outputs: tuple[Tensor, ...], sizes: Sizes
    ) -> None:
        self._slabs, self._count = slabs, sizes.of(slabs.count)
        self.tasks, self.inputs, self.outputs = tasks, slabs.inputs, outputs
        self.summary = f"{slabs.count!r} slabs of {tasks[0].summary} and {len(tasks) - 1} more"
        wiring = [(task.key, task.inputs, task.outputs) for task in tasks]
        self.key = fingerprint([self.inputs, outputs, slabs.count, wiring])

    def _parsed(self, config: Config) -> list[tuple[Task, Config]]:
        try:
            return list(zip(self.tasks, config[_KERNELS], strict=True))
        except (KeyError, TypeError, ValueError):
            raise ConfigError(f"not a list of {len(self.tasks)} kernels' configs") from None

    def forget_estimates(self) -> None:
        for task in self.tasks:
            task.forget_estimates()

    def default(self) -> Config:
        return {_KERNELS: [task.default() for task in self.tasks]}

    def sample(self, rng: random.Random) -> Config:
        """One kernel is drawn, as one slow one among them would hide what the others gain."""
        config, n = self.default(), rng.randrange(len(self.tasks))
        config[_KERNELS][n] = self.tasks[n].sample(rng)
        return config

    def mutate(self, config: Config, rng: random.Random) -> Config:
        pairs = self._parsed(config)
        (chosen,) = rng.choices(self.tasks, [task.estimate(own) for task, own in pairs])
        return {_KERNELS: [t.mutate(own, rng) if t is chosen else own for t, own in pairs]}

    def estimate(self, config: Config) -> float:
        return self._count * sum(task.estimate(own) for task, own in self._parsed(config))

    def features(self, config: Config) -> dict[str, float]:
        each = enumerate(task.features(own) for task, own in self._parsed(config))
        return {f"{name}_{n}": value for n, own in each for name, value in own.items()}

    def terms(self, config: Config) -> list[Term]:
        terms = (term for task, own in self._parsed(config) for term in task.terms(own))
        return [Term(self._count * seconds, features) for seconds, features in terms]

    def lower(self, config: Config) -> Statement:
        slabs, kernels = self._slabs, [task.lower(own) for task, own in self._parsed(config)]
        lasting = {*self.outputs, *(total for total, _ in slabs.earlier)}
        scratch = [t for task in self.tasks for t in task.outputs if t not in lasting]
        body = [Alias([], [Allocate(scratch, kernels)], pairs=slabs.earlier)]
        unread = [total for total, _ in slabs.earlier if total not in self.outputs]
        return Allocate(unread, [Loop(slabs.number, body, stop=slabs.count)])
