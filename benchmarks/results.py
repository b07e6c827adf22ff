"""Measurements as data, and the ratios that follow from them."""

import datetime
import statistics
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tuner.files import replacing

OURS = ("tuned", "untuned")
PEERS = ("eager", "compile", "jax")


class Measurement(msgspec.Struct):
    """Without `seconds` the side has no time that counts, and `note` says why."""

    seconds: float | None = None
    peak_bytes: int = 0  # the results and all scratch memory
    error: float | None = None
    note: str = ""
    date: datetime.datetime = msgspec.field(
        default_factory=lambda: datetime.datetime.now(datetime.UTC)
    )


class Row(msgspec.Struct):
    group: str
    device: str
    input_bytes: int
    output_bytes: int
    fmas_per_second: float
    bytes_per_second: float
    limit: tuple[float, str] = (
        0,
        "",
    )  # the least seconds that the hardware allows, and what sets them
    sides: dict[str, Measurement] = {}

    def seconds(self, side: str) -> float | None:
        return self.sides[side].seconds if side in self.sides else None

    def timed(self, sides: Iterable[str]) -> dict[str, float]:
        return {side: seconds for side in sides if (seconds := self.seconds(side))}

    @property
    def best_peer(self) -> str | None:
        times = self.timed(PEERS)
        return min(times, key=times.__getitem__, default=None)

    def ratio(self, side: str) -> float | None:
        """How many times faster than the fastest peer."""
        seconds, peers = self.seconds(side), self.timed(PEERS).values()
        return min(peers) / seconds if seconds and peers else None


class Results(msgspec.Struct):
    format: int = 1
    versions: dict[str, str] = {}
    rows: dict[str, Row] = {}

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")


def load(path: Path) -> Results:
    return msgspec.json.decode(path.read_bytes(), type=Results)


def summary(rows: Iterable[Row], side: str) -> tuple[float, float, int] | None:
    """The geometric mean and the worst of the ratios, and how many there are."""
    ratios = [ratio for row in rows if (ratio := row.ratio(side))]
    return (statistics.geometric_mean(ratios), min(ratios), len(ratios)) if ratios else None
