"""Quantized weights: every engine on the same GGUF file, and full-size models."""

import os
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import checkpoint
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race, Turns
from benchmarks.suites.common import LIMITS, LONG, peer_engine, sash_engine
from benchmarks.suites.start import MODELS, real_gguf
from benchmarks.worker import Contender
from sash.checkpoint.open import open_checkpoint
from sash.model.config import spec_of

CASES = [
    ("gemma-3-1b", "Q4_0", 2048),
    ("gemma-3-1b", "Q4_K_M", 2048),
    ("gemma-3-1b", "Q8_0", 2048),
    ("gemma-3-4b-12-layers", "Q4_0", 2048),
    ("gemma-3-4b-12-layers", "Q4_K_M", 2048),
    ("gpt-oss-4-layers", "MXFP4_MOE", 2048),
    (MODELS[0], "Q4_K_M", 2048),
    ("gemma-3-1b", "Q4_0", LONG),
]
IK_LLAMA_BENCH = os.environ.get("SASH_BENCH_IK_LLAMA")  # the path of its llama-bench, if built


def race_on_files(race: Race) -> None:
    for name, kind, length in CASES:
        file = (real_gguf if name in MODELS else ensure_gguf)(name, kind)
        # Memory is timed just before and after Sash's turn, since its speed drifts.
        contenders = [LIMITS, sash_engine(file), replace(LIMITS, name="machine, after")]
        if not race.alone:
            contenders.append(peer_engine("llama.cpp", "llama", file, build="native"))
        for repack in (False, True) if IK_LLAMA_BENCH and not race.alone else ():
            arguments = {"program": IK_LLAMA_BENCH, "model": str(file), "repack": repack}
            title = "ik, repacked" if repack else "ik_llama.cpp"
            contenders.append(Contender(title, "engines:ik_llama", arguments))
        with race.heat():
            turns = race.turns(contenders, {"prompt_tokens": length, "new_tokens": 64})
        share = _share_of_bandwidth(file, length, turns)
        rows = [{"Phase": phase} | _rates(phase, turns) for phase in ("prefill", "decode")]
        rows[-1]["Of bandwidth"] = f"{share:.0%}"
        race.table(f"{name}, {kind}, at {length:,}: tokens a second, and half their range", rows)


def _rates(phase: str, turns: Turns) -> dict[str, object]:
    rates = {
        name: [turn[phase] for turn in values]
        for name, values in turns.items()
        if phase in values[0]
    }
    row: dict[str, object] = {name: _with_spread(values) for name, values in rates.items()}
    if peers := [median(values) for name, values in rates.items() if name != "Sash"]:
        row["Lead"] = median(rates["Sash"]) / max(peers)
    return row


def _with_spread(values: list[float]) -> str:
    middle = median(values)
    return f"{middle:,.{int(middle < 100)}f} ±{(max(values) - min(values)) / 2 / middle:.0%}"


def _share_of_bandwidth(file: Path, length: int, turns: Turns) -> float:
    spec = spec_of(open_checkpoint(file))
    read = spec.weight_bytes("bfloat16", active=True) + spec.topology.cache_bytes(length, 2)
    around = zip(turns["Sash"], turns["machine"], turns["machine, after"], strict=False)
    return median(
        own["decode"] * read / max(limit["bytes_per_second"] for limit in limits)
        for own, *limits in around
    )


def full_size(race: Race) -> None:
    """Writes 28 GB of checkpoints."""
    rows: list[dict[str, object]] = []
    for name, quant_type, length in (("gpt-oss-20b", None, 1024), ("mistral-7b", "int4", 8192)):
        arguments = {"model": str(checkpoint(name)), "quantize": quant_type, "reuse": True}
        with race.heat():
            case = {"prompt_tokens": length, "new_tokens": 33}
            result = race.once([Contender(name, "request:request", arguments)], case)[name]
        rows.append(
            {
                "Model": f"{name}, {quant_type or 'as published'}",
                "Prompt": length,
                "Load, s": result["load_seconds"],
                "Prefill": length / result["prefill_seconds"],
                "Decode": 32 / result["decode_seconds"],
                "Peak resident, GB": result["peak_bytes"] / 1e9,
            }
        )
    race.table("Full size, tokens a second", rows)
