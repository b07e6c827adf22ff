"""The one pool of threads that runs parallel loops, whichever thread calls a kernel.

TVM's own has threads for each caller, spins for long, and hangs a forked child at its exit.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
import uuid

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from schedules.resources import available_cores
from tuner.host import jobs, native
from tuner.host.native import Value, call, when

MOST_THREADS = 1024
_SPIN_NANOSECONDS = 10**6

# The pool's words: the job; semaphores for one caller at a time, for finished tasks, and for
# each worker's next task; and the count of workers.
_TURN, _DONE, _WORKERS, _STARTS = range(jobs.FAILED + 1, jobs.FAILED + 5)
_state = (ctypes.c_int64 * (_STARTS + MOST_THREADS))()
_STATE = ctypes.addressof(_state)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.malloc.restype = _libc.sem_open.restype = ctypes.c_void_p
_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


class _Pool:
    def __init__(self) -> None:
        self.workers: list[int] | None = None  # their ids, once they have started
        self.callers_core = -1
        self.starting = threading.Lock()
        _state[_TURN], _state[_WORKERS] = semaphore(1), 0


def semaphore(value: int) -> int:
    """Its address. It is never freed."""
    if sys.platform == "linux":
        address = _libc.malloc(128)
        _libc.sem_init(ctypes.c_void_p(address), 0, value)
    else:  # macOS has only named ones
        name = f"/{uuid.uuid4().hex[:24]}".encode()
        _libc.sem_open.argtypes = ctypes.c_char_p, ctypes.c_int
        address = _libc.sem_open(name, os.O_CREAT | os.O_EXCL, 0o600, value)
        _libc.sem_unlink(name)
    return int(address)


def acquire(semaphore: Value) -> None:
    """Emits a wait, which spins for a moment and then sleeps."""
    held = native.on_stack([call("sem_trywait", semaphore) == 0])
    now = native.on_stack([0, 0])

    def nanoseconds() -> Value:
        call("clock_gettime", time.CLOCK_MONOTONIC, now.address)
        return T.bind(now[0] * 10**9 + now[1])

    with when(held[0] == 0):
        end = nanoseconds() + _SPIN_NANOSECONDS
        with T.While(held[0] == 0):  # a signal also ends a sleep
            call("sched_yield")
            with T.If(nanoseconds() < end):
                with T.Then():
                    held[0] = call("sem_trywait", semaphore) == 0
                with T.Else():
                    held[0] = call("sem_wait", semaphore) == 0


def _launch(loop: Value, closure: Value, _: Value) -> None:
    state = native.words_at(_STATE)
    acquire(state[_TURN])
    workers = T.bind(state[_WORKERS])
    state[jobs.LOOP], state[jobs.CLOSURE] = loop, closure
    state[jobs.TASKS], state[jobs.FAILED] = workers + 1, 0
    with T.serial(0, workers) as worker:
        call("sem_post", state[_STARTS + worker])
    jobs.run_task(state, 0)
    with T.serial(0, workers):
        acquire(state[_DONE])
    failed = T.bind(state[jobs.FAILED])
    call("sem_post", state[_TURN])
    native.fail_unless(failed == 0)


def _work(worker: Value) -> None:
    state = native.words_at(_STATE)
    with T.While(state[_DONE] != tirx.const(0, "int64")):  # for ever
        acquire(state[_STARTS + worker])
        jobs.run_task(state, worker + 1)
        call("sem_post", state[_DONE])


@functools.cache
def launcher() -> int:
    """The address of a TVMBackendParallelLaunch. Until `start`, it runs on the caller alone."""
    return native.address_of(_launch, "int64", "int64", "int32")


def start() -> None:
    with _pool.starting:
        if _pool.workers is not None:
            return
        work = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(native.address_of(_work, "int64"))
        _state[_DONE], _pool.workers = semaphore(0), []
        for n in range(min(available_cores(), MOST_THREADS) - 1):
            _state[_STARTS + n] = semaphore(0)
            thread = threading.Thread(target=work, args=[n], name="te-adjoint", daemon=True)
            thread.start()
            _pool.workers.append(thread.native_id or 0)
        _state[_WORKERS] = len(_pool.workers)


def spread_workers() -> None:
    """Call before a parallel kernel. It costs a system call only when the caller has moved.

    Linux may wake a worker on the caller's core. As neither then sleeps, both can stay there for
    seconds, at half speed. The caller itself is never pinned.
    """
    if _current_core is None or (core := _current_core()) == _pool.callers_core:
        return
    _pool.callers_core, workers = core, _pool.workers or []
    others = sorted(os.sched_getaffinity(0) - {core})
    if len(others) == len(workers):  # with cores to spare, Linux picks better
        for worker, other in zip(workers, others, strict=True):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(worker, [other])


def _go_on_alone() -> None:
    """A forked child has none of the threads, and is most often one of several."""
    global _pool
    _pool = _Pool()
    _pool.workers = []


_pool = _Pool()
os.register_at_fork(after_in_child=_go_on_alone)
