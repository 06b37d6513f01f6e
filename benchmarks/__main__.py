"""python -m benchmarks [--quick] [--rounds N] [SUITE ...]"""

import argparse
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.race import Race
from benchmarks.suites import attention, length, model, window
from benchmarks.worker import HOME
from sash.kernels.paths import choose_kernels

SUITES = {
    "attention": attention.against_torch,
    "kernel": attention.against_vllm,
    "growth": attention.growth,
    "decode": attention.decode,
    "length": length.run,
    "model": model.run,
    "start": model.start,
    "overhead": model.overhead,
    "window": window.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Race Sash against its peers.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="Sash alone, for tuning")
    parser.add_argument("--rounds", type=int, help="turns for each contender (3; quick: 1)")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")

    results = HOME / "results" / f"{datetime.now():%Y-%m-%d-%H%M%S}.jsonl"
    results.parent.mkdir(parents=True, exist_ok=True)
    race = Race(results, options.rounds or (1 if options.quick else 3), options.quick)
    cpu = dict(
        map(str.strip, line.split(":", 1))
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if ":" in line
    )
    machine: dict[str, object] = {
        key: cpu.get(key) for key in ("model name", "cpu family", "model")
    }
    machine |= {"threads": torch.get_num_threads(), "kernel": choose_kernels().name}
    race.table("Machine", [machine | {name: version(name) for name in ("torch", "transformers")}])
    for name in options.suites or SUITES:
        with race.heat():
            SUITES[name](race)
    print(f"Saved in {results} and {results.with_suffix('.md')}")


main()
