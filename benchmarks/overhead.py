"""The tuner's fixed costs: a tiny call, a look-up in a large log, and --help."""

import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from tvm import te

import tuner
from tuner.log import logfile


def best_of_five(run: Callable[[], object], number: int = 1) -> float:
    return min(timeit.repeat(run, number=number, repeat=5)) / number


def tiny_calls(device: str) -> None:
    """On a GPU, the host's time to queue a call, which here is longer than the kernel's own."""
    a, b = te.placeholder((8, 8)), te.placeholder((8, 8))
    forward = [a, b], [a * b]
    arrays = {"PyTorch": torch.ones(8, 8, device=device)}
    arrays |= {"NumPy": np.ones((8, 8), "float32")} if device == "cpu" else {}
    for program in forward, tuner.training_step(*forward):
        kernel = tuner.compile(*program, "llvm" if device == "cpu" else device)
        for name, array in arrays.items():
            seconds = best_of_five(partial(kernel, *[array] * len(program[0])), 2000)
            counts = f"{len(program[0])} in, {len(program[1])} out"
            print(f"{name} call on {device}, {counts}: {1e6 * seconds:.1f} us")


def main() -> None:
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        tiny_calls(device)
    a, b = te.placeholder((8, 8)), te.placeholder((8, 8))
    forward = [a, b], [a * b]

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        tuner.tune(*forward, trials=1, log=log)
        trial = tuner.read_log(log)[1]
        with log.open("ab") as file:
            for n in range(100_000):
                key = f"{n // 100:024x}"
                file.write(logfile.encode(replace(trial, program=key, kernel=key)))
        seconds = best_of_five(partial(tuner.compile, *forward, log=log))
    print(f"compile from a log of 100,000 records, code cached: {seconds:.2f} s")

    command = [sys.executable, "-m", "tuner", "--help"]
    print(f"--help: {best_of_five(partial(subprocess.run, command, capture_output=True)):.2f} s")


if __name__ == "__main__":
    main()
