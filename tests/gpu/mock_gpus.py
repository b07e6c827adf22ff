"""An environment in which TVM finds GPUs that are really the emulator."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def install(folder):
    """Builds the mock in `folder`, and gives the variables that select it."""
    (folder / "versions").write_text("libcudart.so.13 { global: *; };")
    build = ["g++", "-shared", "-fPIC", "-w", "-O1", "-U_FORTIFY_SOURCE"]
    runtime = [HERE / "mock_driver.cpp", f"-I{HERE.parent / 'schedules' / 'cuda'}"]
    runtime += ["-Wl,-soname,libcudart.so.13", f"-Wl,--version-script={folder / 'versions'}"]
    subprocess.run([*build, *runtime, "-o", folder / "libcudart.so.13"], check=True)
    subprocess.run([*build, "-x", "c++", os.devnull, "-o", folder / "libcuda.so.1"], check=True)
    compiler = shlex.join([sys.executable, "-S", str(HERE / "mock_nvcc.py")])
    (folder / "nvcc").write_text(f'#!/bin/sh\nexec {compiler} "$@"\n')
    (folder / "nvcc").chmod(0o755)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PATH": os.pathsep.join([str(folder), os.environ["PATH"]]),
        "TVM_CUDA_COMPILE_MODE": "nvcc",
        "TE_ADJOINT_CACHE": str(folder / "cache"),
        "MOCK_FOLDER": str(folder),
        "MOCK_LOG": os.devnull,
        "MOCK_GPUS": "90",
    }
