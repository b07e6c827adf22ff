"""The fitted numbers of the CPU model. benchmarks/fit_hardware_model.py refits them from logs."""

from dataclasses import dataclass


@dataclass
class Constants:
    # Cycles
    latency: float = 4.0  # of an addition or a multiply-add
    load: float = 0.08  # beyond its port's time
    loop_turn: float = 0.3
    loop_entry: float = 3.0
    misprediction: float = 15.0  # at the end of a long loop
    resuming: float = 20.0  # to fetch a tile's partial results
    block_entry: float = 25.0
    step_entry: float = 2.0  # of a nest in one step of a scan
    bounds: float = 10.0  # to find a loop's bounds from a mask, and to mispredict its end
    mask_test: float = 1.5  # for a tile that no bound leaves out
    insertion: float = 8.0  # into a sorted list, for each of its entries
    launch: float = 5000.0  # of a parallel loop
    far_run: float = 25.0  # to find a new run of lines beyond L2
    shared_line: float = 40.0  # a cache line that two threads write
    conflict: float = 20.0  # to update a partial result that its neighbours have pushed out of L1
    # Cycles for each element
    copy_straight: float = 1.5  # of a vector of them
    copy_turned: float = 0.5
    finite_check: float = 0.3
    result_in_place: float = 0.15
    result_staged: float = 0.8
    result_shared: float = 1.5
    widening: float = 2.0  # instructions for a vector of 16-bit floats
    # Rates, for each cycle
    issue_width: float = 4.5  # instructions
    l2_bytes: float = 24.0
    l3_bytes: float = 16.0
    memory_bytes: float = 9.0
    # Shares and factors
    two_chains: float = 0.8  # the time of polynomials that are interleaved
    four_chains: float = 0.7
    remainder_power: float = 0.6  # a part p of a tile takes p ** this of its time
    spill: float = 0.1  # added for each of the first spilled registers
    unaligned_load: float = 0.3
    overlap: float = 0.7  # of arithmetic and transfers; the rest adds up
    l2_exposed: float = 0.6
    l1_usable: float = 0.7
    l2_usable: float = 0.6
    write_allocate: float = 1.5  # bytes moved for each byte written
    stream_crowding: float = 0.15  # added for each stream that no prefetcher follows
    copy_exposed: float = 0.7
    unevenness: float = 2.0  # blocks that the last thread has left, where a mask makes them differ
    remainder_code: float = 1.5  # growth of the code for each loop with a remainder
    doubling_code: float = 8000.0  # instructions that double the time


FITTED = Constants()
