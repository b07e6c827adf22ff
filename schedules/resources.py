"""The cores and the memory that this process may use, in a container too."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def available_cores() -> int:
    """The threads that kernels run on: as the environment says, else every usable CPU."""
    asked = os.environ.get("TVM_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return int(asked or min(len(usable) or os.cpu_count() or 1, _quota(_ROOT)))


def available_bytes() -> int:
    limits = (
        *_settings(_ROOT, "", "memory.max"),
        *_settings(_ROOT, "memory", "memory.limit_in_bytes"),
    )
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdecimal())])


@functools.cache
def _quota(root: Path) -> float:
    """Whole cores. Threads beyond them would be stopped for the rest of each period."""
    older = (_settings(root, "cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    pairs = [*map(str.split, _settings(root, "", "cpu.max")), *zip(*older, strict=True)]
    shares = (int(quota) // int(period) for quota, period in pairs if quota.isdecimal())
    return max(min(shares, default=math.inf), 1)


def _settings(root: Path, controller: str, name: str) -> Iterator[str]:
    """A file of our cgroup and of each one above it. In version 2 the controller has no name."""
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup" / controller
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            files = (mount / folder / name for folder in (own, *own.parents))
            yield from (file.read_text().strip() for file in files if os.access(file, os.R_OK))
