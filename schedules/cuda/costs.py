"""From what a block does to the seconds that its grid takes."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass

from schedules.cuda.limits import EXPECTED, WARP, Gpu, ceil_div

LAUNCH_SECONDS = 3e-6
MEMORY_LATENCY = 800.0  # cycles, under load
BARRIER_LATENCY = 40.0

_UNCAPPED, _SQUEEZED = 1.15, 0.85  # the registers that ptxas takes if it may, and if it must
_LOGIC_LANES = 64
_BLOCK_START = 300.0
_L2_SPEEDUP = 1.8  # over device memory
_STALL = 1.6  # cycles between the instructions of a warp that runs alone


@dataclass
class Costs:
    blocks: int
    threads: int
    shared_bytes: int
    registers: float = 0.0
    asked: int = 1  # resident blocks for which the compiler is to leave registers, or EXPECTED
    # Of one warp:
    instructions: float = 0.0
    arithmetic: float = 0.0  # the useful part of the instructions
    logic: float = 0.0  # the part that compares and selects
    tensor_products: float = 0.0
    memory_cycles: float = 0.0  # in the load-store unit
    waits: float = 0.0  # cycles in which it has nothing to issue
    # Of the whole grid:
    l2_bytes: float = 0.0
    device_bytes: float = 0.0
    other_seconds: float = 0.0  # in the kernels that fill or collect

    def add_pass(self, moved: float, gpu: Gpu) -> None:
        self.other_seconds += LAUNCH_SECONDS + moved / gpu.memory_bandwidth

    def resident(self, gpu: Gpu) -> int:
        registers = self.registers if self.asked == EXPECTED else self.registers * _UNCAPPED
        if self.asked > 1:
            capped = gpu.registers_allowed(self.threads * self.asked)
            registers = min(registers, max(capped, self.registers * _SQUEEZED))
        return gpu.resident_blocks(self.threads, max(int(registers), 32), self.shared_bytes)

    def promised(self, gpu: Gpu) -> int:
        return self.resident(gpu) if self.asked == EXPECTED else self.asked

    def bounds(self, gpu: Gpu) -> dict[str, float]:
        """The seconds that each resource would take if it were the only limit."""
        turns = ceil_div(self.blocks, gpu.multiprocessors)
        warps = turns * ceil_div(self.threads, WARP)
        waves = ceil_div(turns, self.resident(gpu))
        alone = _BLOCK_START + self.waits + _STALL * self.instructions + 2 * self.memory_cycles
        return {
            "issue": warps * self.instructions * WARP / gpu.float32_lanes / gpu.clock,
            "logic": warps * self.logic * WARP / _LOGIC_LANES / gpu.clock,
            "tensor": warps * self.tensor_products / gpu.tensor_lanes / gpu.clock,
            "load_store": warps * self.memory_cycles / gpu.clock,
            "latency": waves * alone / gpu.clock,
            "l2": self.l2_bytes / (_L2_SPEEDUP * gpu.memory_bandwidth),
            "device": self.device_bytes / gpu.memory_bandwidth,
        }

    def seconds(self, gpu: Gpu) -> float:
        # Resources overlap, but never perfectly.
        bounds = self.bounds(gpu).values()
        overlapped: float = 0.96 * sum(bound**3 for bound in bounds) ** (1 / 3) + 0.04 * sum(bounds)
        # The count of registers is a guess, so the penalty for spilling starts below the limit.
        allowed = gpu.registers_allowed(self.threads)
        crowding = max(self.registers / allowed - 0.85, 0)
        # Where memory sets the pace, many tilings tie: the plainest of them is the safest.
        oddity = self.registers / 4000 + 0.02 * (self.threads < 4 * WARP or self.threads % WARP > 0)
        return LAUNCH_SECONDS + overlapped * (1 + 8 * crowding + oddity) + self.other_seconds

    def features(self, gpu: Gpu) -> dict[str, float]:
        seconds = self.seconds(gpu)
        features = {f"log_{name}": math.log2(1 + value) for name, value in asdict(self).items()}
        features |= {f"{name}_share": t / seconds for name, t in self.bounds(gpu).items()}
        resident = self.resident(gpu)
        return features | {
            "other_share": self.other_seconds / seconds,
            "arithmetic_density": self.arithmetic / max(self.instructions, 1),
            "occupancy": resident * self.threads / gpu.resident_threads,
            "waves": self.blocks / (resident * gpu.multiprocessors),
        }
