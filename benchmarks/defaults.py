"""How far the default is behind 64 tuned trials, on operators that the model never trained on."""

import argparse
import statistics
from pathlib import Path

import generated

import tuner
from schedules import Machine, Plan, Program
from tuner.log.records import StepRecord


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=len(generated.FAMILIES), help="of operators")
    parser.add_argument("--first", type=int, default=generated.HELD_OUT, help="seed")
    parser.add_argument("--log", type=Path, default=Path("build/defaults.jsonl"))
    args = parser.parse_args()
    args.log.unlink(missing_ok=True)
    print("| Operator | Default, ms | Tuned, ms | Ratio | Fusion |\n|---|---:|---:|---:|---|")
    ratios = []
    for seed in range(args.first, args.first + args.count):
        name, (*_, graph) = generated.operator(seed)
        tuner.tune(*graph, trials=64, log=args.log)
        step = tuner.read_log(args.log)[-1]
        assert isinstance(step, StepRecord)
        usual = Plan(Program.from_te(*graph), Machine.of("llvm")).fusion
        changed = {knob: choice for knob, choice in step.fusion.items() if choice != usual[knob]}
        ratios.append(step.speedup)
        times = f"{1e3 * step.default_seconds:.3g} | {1e3 * step.seconds:.3g}"
        print(f"| {name} | {times} | {step.speedup:.2f}x | {changed or ''} |", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
