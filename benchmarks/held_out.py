"""Backward kernels that the shipped cost model is not trained on."""

import argparse
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

# The workload, and the input whose gradient is the kernel.
KERNELS = {
    "l1_distance": 0,
    "log_matmul": 0,
    "matmul": 1,
    "conv3x3": 1,
    "depthwise_conv": 0,
    "band_scores": 1,
}


def backward_kernel(name: str) -> tuple[list[Any], list[Any]]:
    inputs, (_, *gradients) = WORKLOADS[name].step()
    return list(inputs), [gradients[KERNELS[name]]]


def argument_parser(description: str | None, folder: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(KERNELS), metavar="KERNEL")
    parser.add_argument("--folder", type=Path, default=Path("build", folder), help="for results")
    return parser
