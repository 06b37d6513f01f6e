"""What the lossy options cost, on a trained model and real text."""

import math
import statistics
from pydoc_data.topics import topics

import psutil

import sash
from benchmarks.race import Race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(llm: sash.LLM, count: int) -> list[int]:
    """From Python's language reference, which comes with Python."""
    assert llm.tokenizer
    names = ("objects", "execmodel", "exceptions", "import", "types", "specialnames")
    text = " ".join(" ".join(topics[name].split()) for name in names)
    return llm.tokenizer.encode(text)[:count]


def _perplexity(scores: list[float]) -> float:
    return math.exp(-statistics.fmean(scores))


def streaming(race: Race) -> None:
    windows = {"Full": None, "4+252": sash.Window(252, first=4), "0+256": sash.Window(256)}
    engines = {name: sash.LLM(MODEL, streaming=window) for name, window in windows.items()}
    tokens = prose(engines["Full"], 2048)
    row: dict[str, object] = {n: _perplexity(llm.score(tokens)) for n, llm in engines.items()}
    race.table("Perplexity on 2,048 tokens", [row])

    # The same passage again and again, so that any drift comes from the position alone.
    llm = engines["4+252"]
    length, memory = llm.spec.positions, {}

    def watch(done: int, _: int) -> None:
        memory[done // length] = psutil.Process().memory_info().rss, llm.cache.used_bytes

    scores = [0.0, *llm.score(prose(llm, length) * 10 + [0], progress=watch)]
    rows: list[dict[str, object]] = [
        {
            "Up to": (index + 1) * length,
            "Perplexity": f"{_perplexity(scores[index * length + 1 : (index + 1) * length]):.3f}",
            "Resident, MB": memory[index][0] / 1e6,
            "Cache, MB": memory[index][1] / 1e6,
        }
        for index in range(10)
    ]
    race.table("Streaming 4+252 to ten times the trained length", rows)
