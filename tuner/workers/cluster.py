"""Measuring on a Dask cluster: each Dask worker keeps one of our worker processes."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from tuner.building.cache import GENERATOR
from tuner.errors import TuningError
from tuner.log.records import Failure, canonical
from tuner.workers.messages import Describe, Hardware, Job, Reply, Request
from tuner.workers.pool import Pool, Worker

try:
    import distributed
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError
except ImportError as error:
    raise ImportError("tuning on a cluster needs the `cluster` extra of te-adjoint") from error

_WAIT_FOR_WORKERS = 30


class RemoteWorker:
    """Dask owns the Worker. When we let go of it, or die, it is collected and its process ends."""

    def __init__(self, client: Any, address: str, job: Any) -> None:
        self._client, self._address = client, address
        self._worker = self._submit(Worker, job)
        self._closed = False

    def _submit(self, function: Any, *args: Any) -> Any:
        return self._client.submit(function, *args, workers=[self._address], pure=False)

    def call(self, request: Request, seconds: float) -> Reply | None:
        future = self._submit(Worker.call, self._worker, request, seconds)
        # A task pinned to a worker that has gone would wait for ever.
        with contextlib.suppress(distributed.KilledWorker, CancelledError, ConnectionError):
            while not self._closed and self._address in self._client.nthreads():
                with contextlib.suppress(TimeoutError):
                    reply: Reply | None = future.result(timeout=0.5)
                    return reply
        return Reply(failure=Failure("lost", f"the worker {self._address} left"), phase="wait")

    def close(self) -> None:
        self._closed = True
        distributed.fire_and_forget(self._submit(Worker.close, self._worker))
        self._worker.release()


@contextlib.contextmanager
def connect(cluster: Any, job: Job, seconds: float) -> Iterator[tuple[Pool, Hardware]]:
    """A pool of the largest group of workers that have the same hardware, and that hardware."""
    with contextlib.ExitStack() as stack:
        client = cluster
        if not isinstance(cluster, distributed.Client):
            client = stack.enter_context(
                distributed.Client(cluster, set_as_default=False, timeout=10)
            )
        try:
            client.wait_for_workers(1, timeout=min(_WAIT_FOR_WORKERS, seconds))
        except TimeoutError:
            raise TuningError("the cluster has no workers") from None
        stack.enter_context(_while_connected())
        pool = Pool([RemoteWorker(client, address, job) for address in sorted(client.nthreads())])
        stack.callback(pool.close)
        with ThreadPoolExecutor(len(pool.seats)) as threads:
            replies = list(threads.map(lambda seat: seat.call(Describe(), seconds), pool.seats))
        hardware = _commonest(replies)
        for seat, reply in zip(list(pool.seats), replies, strict=True):
            if not reply or reply.hardware != hardware:
                pool.drop(seat)
        yield pool, hardware


@contextlib.contextmanager
def _while_connected() -> Iterator[None]:
    try:
        yield
    except (CommClosedError, ClosedClientError) as error:
        raise TuningError("the cluster's scheduler was lost; the log keeps the trials") from error


def _commonest(replies: list[Reply | None]) -> Hardware:
    found = [reply.hardware for reply in replies if reply and reply.hardware]
    if not found:
        cause = next((reply.failure for reply in replies if reply), "none answered in time")
        raise TuningError(f"no worker of the cluster can measure this target ({cause})")
    if not (usable := [each for each in found if each.generator == GENERATOR]):
        raise TuningError("the cluster runs another release of te-adjoint or TVM than this one")
    counts = Counter(map(canonical, usable))
    return max(usable, key=lambda each: (counts[canonical(each)], each.device))
