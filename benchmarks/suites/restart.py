"""The cache on disk: a long prompt after a kill, and what writing it costs."""

import os
import random
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import httpx

from benchmarks.checkpoints import SHAPES, with_words
from benchmarks.contenders.server import start
from benchmarks.race import Race
from benchmarks.suites.common import LONG
from benchmarks.suites.serve import SASH
from benchmarks.worker import HOME
from sash.engine.config import EngineConfig
from sash.engine.core import Engine
from sash.model.config import read_spec
from sash.server.driver import CHUNK_SIZES

MODEL, RESTARTS, STREAMS = "gemma-3-270m", 3, 4


def run(race: Race) -> None:
    model = with_words(MODEL)
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        command = [*SASH, str(model), "--no-speculate", "--cache-dir", folder]
        cold, *warm = (_first_token(command, Path(folder)) for _ in range(1 + RESTARTS))
        stored = sum(512 * path.stat().st_blocks for path in Path(folder).rglob("*"))
    layers, after = read_spec(SHAPES[MODEL]).layers, median(seconds for _, seconds, _ in warm)
    row: dict[str, object] = {
        "Cold, s": cold[1],
        "After a kill, s": after,
        "Sooner": cold[1] / after,
        "Same bits": "yes" if all(choices == cold[2] for *_, choices in warm) else "NO",
        "Start, s": median(seconds for seconds, *_ in warm),
        "On disk, MB": stored / 1e6,
        "Full length, MB": sum(4 * LONG * n.key_heads * n.head_size for n in layers) / 1e6,
    }
    race.table(f"First token of a {LONG:,}-token prompt, from the server", [row])
    rows = [
        {"Beside a prompt of": n, "Slower by": _writing_cost(model, n)} for n in (1, 2048, 8192)
    ]
    race.table(f"What writing costs {STREAMS} running streams", rows)


def _prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(10, 30_000), k=length)


def _first_token(command: list[str], folder: Path) -> tuple[float, float, object]:
    """From a new server, with the folder out of the file cache. A second later, it is killed."""
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = perf_counter()
    server, url = start(command)
    try:
        with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
            client.post("/v1/completions", json={"prompt": [5], "max_tokens": 1})  # its worker
            body = {"prompt": _prompt(LONG), "max_tokens": 1, "temperature": 0, "logprobs": 20}
            asked = perf_counter()
            choices = client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
            return asked - started, perf_counter() - asked, choices
    finally:
        sleep(1)
        server.kill()
        server.wait()


def _writing_cost(model: Path, prompt_tokens: int) -> str:
    """Two engines take steps in turn. A step ends only once its pages are written, so the figure
    is an upper bound: a spare core would hide the writes."""
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        configs = (EngineConfig(model, speculate=False, cache_dir=d) for d in (None, folder))
        seconds = {Engine(config, CHUNK_SIZES): 0.0 for config in configs}
        prompts = [_prompt(32, seed) for seed in range(STREAMS)] + [_prompt(prompt_tokens, -9)]
        options = {"max_tokens": 999, "temperature": 0, "ignore_eos": True}
        for engine in seconds:
            for request in engine.inputs.text(prompts, options):
                engine.add(request)
        steps = prompt_tokens // CHUNK_SIZES["cpu"] + 2 if prompt_tokens > 1 else 256
        for step in range(steps):
            for engine in list(seconds)[:: 1 if step % 2 else -1]:
                started = perf_counter()
                engine.step()
                if engine.folder:
                    engine.folder.flush()
                seconds[engine] += (perf_counter() - started) * (step > 0)
        plain, writing = seconds.values()
    return f"{writing / plain - 1:.1%}"
