"""What a tuning run and its workers say to each other."""

from dataclasses import dataclass, field
from typing import Any

from tuner.errors import TuningError
from tuner.log.history import Choice, SizeValues
from tuner.log.records import Failure
from tuner.runtime.binary import Binary


@dataclass(frozen=True)
class Job:
    graph: str
    target: Any
    sizes: SizeValues
    seed: int
    examples: list[Any] | None
    timeout: float
    on_cluster: bool = False


@dataclass(frozen=True)
class Describe:
    """Asks what the job's target means on the worker's machine."""


@dataclass(frozen=True)
class Trial:
    """Build, check and time one kernel of a choice, or the whole program if `kernel` is None."""

    choice: Choice
    kernel: str | None = None
    best: float | None = None  # a candidate far slower than this is not timed for long
    known_code: frozenset[str] = frozenset()
    built: "Reply | None" = None  # to the `Build` of this trial, if another worker did that


@dataclass(frozen=True)
class Build:
    """Only the building of a trial."""

    trial: Trial


@dataclass(frozen=True)
class Race:
    """Time whole programs in turns, so that a drifting machine treats them alike."""

    choices: list[Choice]
    seconds: float


Request = Describe | Build | Trial | Race


@dataclass(frozen=True)
class Hardware:
    target: dict[str, Any]
    device: str
    generator: str


@dataclass(frozen=True)
class Reply:
    times: list[list[float]] = field(default_factory=list)  # a row for each thing timed
    code: str | None = None  # alone, it means that this code is already known
    binary: Binary | None = None
    hardware: Hardware | None = None
    failure: Failure | None = None
    phase: str = ""  # where the failure happened

    def as_fatal_error(self) -> TuningError:
        """For a failure that no other candidate would escape."""
        if self.phase == "start":
            return TuningError(f"a worker could not start ({self.failure})")
        return TuningError(
            f"the default schedule failed, so nothing can be checked ({self.failure}). "
            "If the operator needs particular inputs, pass them as `examples`"
        )


@dataclass(frozen=True)
class Phase:
    """The worker's promise to send something more within `seconds`."""

    name: str
    seconds: float | None
