"""The default thread count against one thread, while other processes want the same cores."""

import subprocess
import sys
from contextlib import ExitStack

from benchmarks.checkpoints import checkpoint
from benchmarks.race import Race
from benchmarks.suites.common import sash_engine


def run(race: Race) -> None:
    folder = checkpoint("gemma-3-270m")
    contenders = [
        sash_engine(folder, "Default"),
        sash_engine(folder, "One thread", OMP_NUM_THREADS="1"),
    ]
    rows: list[dict[str, object]] = []
    with ExitStack() as stack:
        for busy in range(3):
            if busy:
                # In a session of its own, as the contenders are: Linux shares time by session.
                spin = [sys.executable, "-c", "while True: pass"]
                process = stack.enter_context(subprocess.Popen(spin, start_new_session=True))
                stack.callback(process.kill)
            medians = race.run(contenders, {"prompt_tokens": 1024, "new_tokens": 128}, repeats=2)
            for phase in ("prefill", "decode"):
                rates = {name: figures[phase] for name, figures in medians.items()}
                ratio = rates["Default"] / rates["One thread"]
                rows.append({"Busy processes": busy, "Phase": phase, **rates, "Ratio": ratio})
    race.table("gemma-3-270m on a shared machine, tokens a second", rows)
