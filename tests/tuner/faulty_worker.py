"""A tuning worker whose candidates misbehave.

The file named by FAULTS lists one fault a line. Each candidate takes the next.
"""

import ctypes
import os
import sys
from pathlib import Path

sys.modules["torch"] = None

import numpy as np  # noqa: E402

from tuner.workers import bench, main  # noqa: E402
from tuner.workers.messages import Phase  # noqa: E402

FAULTS = Path(os.environ["FAULTS"])


class Faulty:
    imports = ()

    def __init__(self, module, fault):
        self.function, self.fault = module["main"], fault

    def __getitem__(self, name):
        return self.run

    def run(self, *args):
        output = args[-1]
        before = output.flat[-1]
        if self.fault == "crash":
            ctypes.string_at(0)
        if self.fault == "hang":
            FAULTS.with_suffix(".hanging").touch()
            ctypes.CDLL(None).pause()
        if self.fault == "instant":
            return
        self.function(*args)
        if self.fault == "partial":
            output.flat[-1] = before
        if self.fault == "wrong":
            output.flat[output.size // 2] += 0.01 * np.abs(output).mean()


def faulty_measure(self, module, case, scalars, best, code):
    if code is not None and (faults := FAULTS.read_text().split()):
        FAULTS.write_text("\n".join(faults[1:]))
        if faults[0] == "unbuildable":
            self._announce(Phase("build", 60))
            raise RuntimeError("injected")
        if faults[0] != "none":
            module = Faulty(module, faults[0])
    return real_measure(self, module, case, scalars, best, code)


real_measure, bench.Bench._measure = bench.Bench._measure, faulty_measure
main.main()
