"""From what a block does to the seconds that its grid takes."""

import math
from dataclasses import asdict, dataclass

from schedules.cuda.gpu import EXPECTED, WARP, Gpu, ceil_div
from schedules.cuda.model.constants import FITTED

_LOGIC_LANES = 64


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
        self.other_seconds += FITTED.launch_seconds + moved / gpu.memory_bandwidth

    def resident(self, gpu: Gpu) -> int:
        registers = self.registers if self.asked == EXPECTED else self.registers * FITTED.uncapped
        if self.asked > 1:
            capped = gpu.registers_allowed(self.threads * self.asked)
            registers = min(registers, max(capped, self.registers * FITTED.squeezed))
        return gpu.resident_blocks(self.threads, max(int(registers), 32), self.shared_bytes)

    def promised(self, gpu: Gpu) -> int:
        return self.resident(gpu) if self.asked == EXPECTED else self.asked

    def bounds(self, gpu: Gpu) -> dict[str, float]:
        """The seconds that each resource would take if it were the only limit."""
        turns = ceil_div(self.blocks, gpu.multiprocessors)
        warps = turns * ceil_div(self.threads, WARP)
        waves = ceil_div(turns, self.resident(gpu))
        alone = (
            FITTED.block_start
            + self.waits
            + FITTED.stall * self.instructions
            + 2 * self.memory_cycles
        )
        return {
            "issue": warps * self.instructions * WARP / gpu.float32_lanes / gpu.clock,
            "logic": warps * self.logic * WARP / _LOGIC_LANES / gpu.clock,
            "tensor": warps * self.tensor_products / gpu.tensor_lanes / gpu.clock,
            "load_store": warps * self.memory_cycles / gpu.clock,
            "latency": waves * alone / gpu.clock,
            "l2": self.l2_bytes / (FITTED.l2_speedup * gpu.memory_bandwidth),
            "device": self.device_bytes / gpu.memory_bandwidth,
        }

    def seconds(self, gpu: Gpu) -> float:
        bounds = self.bounds(gpu).values()
        softest_max: float = sum(bound**3 for bound in bounds) ** (1 / 3)
        overlapped = (1 - FITTED.exposed) * softest_max + FITTED.exposed * sum(bounds)
        # The count of registers is a guess, so the penalty for spilling starts below the limit.
        allowed = gpu.registers_allowed(self.threads)
        crowding = max(self.registers / allowed - FITTED.squeezed, 0)
        # Where memory sets the pace, many tilings tie: the plainest of them is the safest.
        is_odd = self.threads < 4 * WARP or self.threads % WARP > 0
        penalty = FITTED.spill * crowding + self.registers / 4000 + FITTED.odd_block * is_odd
        return FITTED.launch_seconds + overlapped * (1 + penalty) + self.other_seconds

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
