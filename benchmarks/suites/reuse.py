"""A long prompt's first token from the server: cold, after an edit, and after a kill."""

import os
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import httpx

from benchmarks.checkpoints import with_words
from benchmarks.contenders.server import start
from benchmarks.race import Race
from benchmarks.suites.common import LONG, SASH
from benchmarks.worker import HOME

MODEL, EDIT, RESTARTS = "gemma-3-270m", 300, 3


def run(race: Race) -> None:
    prompt = random.Random(0).choices(range(10, 30_000), k=LONG)
    edited = [*prompt[:-EDIT], 9, *prompt[1 - EDIT :]]
    with tempfile.TemporaryDirectory(dir=HOME) as name:
        cold, after_edit = _first_tokens(folder := Path(name), [prompt, edited])
        warm = [_first_tokens(folder, [prompt])[0] for _ in range(RESTARTS)]
        stored = sum(512 * path.stat().st_blocks for path in folder.rglob("*"))
    row: dict[str, object] = {
        "Cold, s": cold[0],
        "After an edit, s": after_edit[0],
        "After a kill, s": median(seconds for seconds, _ in warm),
        "Same bits": "yes" if all(choices == cold[1] for _, choices in warm) else "NO",
        "On disk, MB": stored / 1e6,
    }
    race.table(f"First token of a {LONG:,}-token prompt", [row])


def _first_tokens(folder: Path, prompts: Sequence[list[int]]) -> list[tuple[float, object]]:
    """From a new server, with the folder out of the file cache. A second later, it is killed."""
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    server, url = start([SASH, "serve", str(with_words(MODEL)), "--cache-dir", str(folder)])

    def ask(prompt: list[int]) -> tuple[float, object]:
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 20}
        asked, reply = perf_counter(), client.post("/v1/completions", json=body)
        return perf_counter() - asked, reply.raise_for_status().json()["choices"]

    try:
        with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
            ask([5])  # waits for its worker process
            return list(map(ask, prompts))
    finally:
        sleep(1)
        server.kill()
        server.wait()
