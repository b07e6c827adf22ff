"""Stands in for nvcc: compiles for the emulator, and writes a "cubin" for mock_driver.cpp."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

EMULATOR = Path(__file__).parents[1] / "schedules" / "cuda"
sys.path.insert(0, str(EMULATOR))

from emulated_source import translate  # noqa: E402

arch = next(word for word in sys.argv if word.startswith("-arch=")).removeprefix("-arch=")
cubin, source = map(Path, sys.argv[-2:])
text, _ = translate(source.read_text(), "*({kind}*)values[{n}]")
folder = Path(os.environ["MOCK_FOLDER"])
library = folder / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
if not library.exists():
    draft = library.with_suffix(f".{os.getpid()}")
    command = ["g++", "-shared", "-fPIC", "-w", f"-I{EMULATOR}", "-o", draft, "-x", "c++", "-"]
    command += ["-x", "none", folder / "libcudart.so.13"]
    subprocess.run(command, input=text, text=True, check=True)
    draft.replace(library)
cubin.write_text(f"{arch} {library}\n")
