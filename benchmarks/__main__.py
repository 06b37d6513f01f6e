"""python -m benchmarks [--quick] [--rounds N] [--only REGEX] [SUITE ...]"""

import argparse
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.race import Race
from benchmarks.suites import (
    attention,
    context,
    drop_in,
    encoders,
    images,
    many_cores,
    models,
    quality,
    reuse,
    serve,
    speculation,
    start,
    window,
)
from benchmarks.worker import RESULTS
from sash.kernels.tensor_paths import choose_kernels

SUITES = {
    "models": models.run,
    "context": context.run,
    "prose": speculation.prose,
    "tasks": speculation.greedy_tasks,
    "without-gain": speculation.without_gain,
    "start": start.run,
    "reuse": reuse.run,
    "serve": serve.run,
    "window": window.run,
    "many-cores": many_cores.run,
    "encoders": encoders.run,
    "images": images.run,
    "attention": attention.run,
    "drop-in": drop_in.run,
    "rounding": quality.rounding,
    "streaming": quality.streaming,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Race Sash against its peers.")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="Sash alone, for tuning")
    parser.add_argument("--rounds", type=int, help="turns for each contender (3; quick: 1)")
    parser.add_argument("--only", default="", help="a pattern, for some of a suite's cases")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")

    results = RESULTS / f"{datetime.now():%Y-%m-%d-%H%M%S}.jsonl"
    results.parent.mkdir(parents=True, exist_ok=True)
    race = Race(results, options.rounds or (1 if options.quick else 3), options.quick, options.only)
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


if __name__ == "__main__":
    main()
