"""The program that a worker process runs. Its argument is the descriptor of its socket."""

import contextlib
import os
import sys
import threading
import time
from multiprocessing.connection import Connection

from tuner.workers import locks


def _exit_with(parent: int) -> None:
    """Even a parent that is killed, while a candidate hangs, must leave no worker behind."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM would spend seconds importing it

    with locks.hold(None, alone=False):  # importing TVM would disturb another worker's timing
        from tuner.log.records import Failure
        from tuner.workers.bench import Bench
        from tuner.workers.messages import Phase, Reply

    connection, phase = Connection(descriptor), "start"

    def announce(entered: Phase) -> None:
        nonlocal phase
        phase = entered.name
        connection.send(entered)

    with contextlib.suppress(EOFError):
        job, bench = connection.recv(), None
        while request := connection.recv():
            try:
                bench = bench or Bench(job, announce)
                reply = bench.serve(request)
            except Exception as error:
                message = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
                reply = Reply(
                    failure=Failure("build" if phase == "build" else "run", message), phase=phase
                )
            connection.send(reply)


if __name__ == "__main__":
    main()
