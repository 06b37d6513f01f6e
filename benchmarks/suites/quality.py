"""What the lossy options cost, on a trained model and real text."""

import math
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch

import sash
from benchmarks.race import Race
from sash.kernels.step import Chunk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PASSAGE = 512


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


def rounding(race: Race) -> None:
    """Each model runs in float32, so that all its error comes from what was quantised."""
    exact = sash.LLM(MODEL, dtype="float32")
    tokens = prose(exact, 8 * _PASSAGE)
    passages = [tokens[start : start + _PASSAGE] for start in range(0, len(tokens), _PASSAGE)]
    truth = [_log_probs(exact, passage) for passage in passages]
    rows: list[dict[str, object]] = []

    def compare(name: str, **options: Any) -> None:
        llm = sash.LLM(MODEL, dtype="float32", **options)
        pairs = [
            (expected, _log_probs(llm, passage))
            for expected, passage in zip(truth, passages, strict=True)
        ]
        divergence = statistics.fmean((p.exp() * (p - q)).sum(1).mean().item() for p, q in pairs)
        same = statistics.fmean(
            (p.argmax(1) == q.argmax(1)).float().mean().item() for p, q in pairs
        )
        rows.append(
            {"Rounding": name, "KL divergence": divergence, "Same top token": f"{same:.1%}"}
        )

    compare("int8", quantize="int8")
    compare("int4", quantize="int4")
    compare("int8 cache", kv_dtype="int8")
    race.table(f"Against the unquantised model, on {len(tokens):,} tokens", rows)


def _log_probs(llm: sash.LLM, tokens: list[int]) -> torch.Tensor:
    """Whole distributions, which no public call gives."""
    cache, runner = llm.cache, llm.engine.runner
    sequence = cache.cold(len(tokens), all_rows=True)
    cache.allocate(sequence, len(tokens))
    chunk = Chunk(tokens, 0, sequence.plan.cone, sequence.tables, logit_rows=len(tokens))
    logits = runner.submit([chunk])().logits
    cache.free(sequence)
    assert logits
    return torch.as_tensor(logits.values).log_softmax(1)
