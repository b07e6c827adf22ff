"""Keeps timings apart, across all the workers of all the tuning runs on one machine."""

import contextlib
import fcntl
import hashlib
import os
import socket
from collections.abc import Iterator

from tuner.files import cache_folder


@contextlib.contextmanager
def hold(gpu: int | None, *, alone: bool) -> Iterator[None]:
    """Uses a GPU or else the CPU, alone or with others. Death releases it, as it does any flock."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    unit = "cpu " if gpu is None else f"cuda {visible.split(',')[gpu].strip() if visible else gpu}"
    name = hashlib.sha256(f"{socket.gethostname()} {unit}".encode()).hexdigest()[:16]
    stem = cache_folder() / name
    # NFS gives a shared lock only on a file that is open for reading.
    with open(f"{stem}.queue", "a") as queue, open(f"{stem}.lock", "a+") as device:
        fcntl.flock(queue, fcntl.LOCK_EX)  # without a queue, builds would starve a timing
        fcntl.flock(device, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield
