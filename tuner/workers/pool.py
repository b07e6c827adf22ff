"""Worker processes with deadlines, and handing requests to whichever is free."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from multiprocessing import Pipe
from typing import Protocol, TypeVar

from tuner.errors import TuningError
from tuner.log.records import Failure
from tuner.workers.messages import Build, Job, Phase, Reply, Request, Trial

COMMAND = [sys.executable, "-P", "-m", "tuner.workers.main"]
_STARTUP_SECONDS = 300

R = TypeVar("R", bound=Request)


class Seat(Protocol):
    def call(self, request: Request, seconds: float) -> Reply | None:
        """None if `seconds` run out first."""

    def close(self) -> None: ...


class _Process:
    def __init__(self, job: Job) -> None:
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._output.close)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
        }
        if job.on_cluster:  # Dask's nanny sets it to 1, for its own sake
            environment.pop("OMP_NUM_THREADS", None)
        with theirs:
            self._process = subprocess.Popen(
                [*COMMAND, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self.has_job = False
        self.stop = weakref.finalize(self, _stop, self._process)

    def cause_of_death(self) -> str:
        status = self._process.wait()
        self._output.seek(0)
        last_words = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return ": ".join([str(cause), *(line[:300] for line in last_words)])


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


class Worker:
    """A process that serves one job, and is replaced whenever a candidate may have damaged it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._process = _Process(job)
        self._closed = False
        self._replacing = threading.Lock()

    def call(self, request: Request, seconds: float) -> Reply | None:
        with self._replacing:
            if self._closed:
                return None
            if not self._process.stop.alive:
                self._process = _Process(self._job)
        reply = self._exchange(request, time.monotonic() + seconds)
        # Wild writes and CUDA faults outlast the candidate that caused them.
        if reply is None or (reply.failure and reply.failure.kind != "build"):
            self._process.stop()
        return reply

    def _exchange(self, request: Request, deadline: float) -> Reply | None:
        process, phase = self._process, Phase("start", _STARTUP_SECONDS)
        try:
            if not process.has_job:
                process.connection.send(self._job)
                process.has_job = True
            process.connection.send(request)
            while True:
                left = deadline - time.monotonic()
                limit = min(phase.seconds or math.inf, max(left, 0))
                if not process.connection.poll(None if math.isinf(limit) else limit):
                    failure = Failure("timeout", f"the {phase.name} took over {limit:.3g} s")
                    return Reply(failure=failure, phase=phase.name) if limit < left else None
                if isinstance(message := process.connection.recv(), Reply):
                    return message
                phase = message
        except (EOFError, ConnectionError):
            return Reply(failure=Failure("crash", process.cause_of_death()), phase=phase.name)

    def close(self) -> None:
        with self._replacing:
            self._closed = True
            self._process.stop()


class Relay:
    """A seat that builds in a process of its own, and hands the code to a shared `runner`.

    So a GPU has one process with one copy of the data, however many build for it.
    """

    def __init__(self, job: Job, runner: Worker, turn: threading.Lock) -> None:
        self._builder, self._runner, self._turn = Worker(replace(job, examples=None)), runner, turn

    def call(self, request: Request, seconds: float) -> Reply | None:
        end = time.monotonic() + seconds
        if isinstance(request, Trial):
            built = self._builder.call(Build(request), seconds)
            if built is None or built.binary is None:
                return built
            request = replace(request, built=built)
        with self._turn:
            left = end - time.monotonic()
            return self._runner.call(request, left) if left > 0 else None

    def close(self) -> None:
        self._builder.close()
        self._runner.close()


def local_seats(job: Job, count: int, on_gpu: bool) -> list[Seat]:
    if not on_gpu:
        return [Worker(job) for _ in range(count)]
    runner, turn = Worker(job), threading.Lock()
    return [Relay(job, runner, turn) for _ in range(count)]


class Pool:
    def __init__(self, seats: Sequence[Seat]) -> None:
        self.seats = list(seats)
        self._threads = ThreadPoolExecutor(max(len(seats), 1))

    def run(self, requests: Iterable[R], deadline: float) -> Iterator[tuple[R, Reply]]:
        """Replies as they come. `requests` is read only when a worker is free for the next."""
        waiting, idle = iter(requests), self.seats[::-1]
        busy: dict[Future[Reply | None], tuple[Seat, R]] = {}
        while True:
            if not self.seats:
                raise TuningError("every worker of the cluster was lost")
            while idle and time.monotonic() < deadline and (request := next(waiting, None)):
                seat = idle.pop()
                future = self._threads.submit(seat.call, request, deadline - time.monotonic())
                busy[future] = seat, request
            if not busy:
                return
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                (seat, request), reply = busy.pop(future), future.result()
                if reply and reply.failure and reply.failure.kind == "lost":
                    self.drop(seat)
                else:
                    idle.append(seat)
                if reply:
                    yield request, reply

    def drop(self, seat: Seat) -> None:
        self.seats.remove(seat)
        seat.close()

    def close(self) -> None:
        for seat in self.seats:
            seat.close()
        self._threads.shutdown()
