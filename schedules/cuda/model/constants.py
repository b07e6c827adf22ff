"""The numbers of the GPU model that are not a card's. benchmarks/fit_hardware_model.py fits
them to the trials in logs/cuda/trials."""

from dataclasses import dataclass


@dataclass
class Constants:
    launch_seconds: float = 3e-6
    # Cycles
    memory_latency: float = 640.0  # under load
    shared_latency: float = 40.0
    barrier_latency: float = 40.0
    shuffle_latency: float = 75.0
    block_start: float = 300.0
    stall: float = 1.6  # between the instructions of a warp that runs alone
    # Instructions
    prologue: float = 30.0
    loop_turn: float = 24.0
    global_access: float = 3.6
    division: float = 2.0  # to take a joined axis apart, for each chunk copied
    # Registers
    base_registers: float = 18.0
    uncapped: float = 1.15  # what ptxas takes if it may, for each that we count
    squeezed: float = 0.85  # and if it must
    # Shares and factors
    l2_speedup: float = 1.8  # over device memory
    exposed: float = 0.04  # of each resource's time, which overlaps with no other's
    spill: float = 8.0  # added for each share of the registers beyond `squeezed`
    odd_block: float = 0.007  # added for a block of few or partial warps


FITTED = Constants()
