"""Quantized weights: every engine on the same GGUF file, and full-size models."""

import os

from benchmarks.checkpoints import checkpoint
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race
from benchmarks.suites.common import LONG, peer_engine, sash_engine
from benchmarks.suites.rates import rates_row, share_of_bandwidth
from benchmarks.suites.start import MODELS, real_gguf
from benchmarks.worker import Contender
from sash.kernels.paths import forced_path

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
    for name, kind, length in race.chosen(CASES):
        file = (real_gguf if name in MODELS else ensure_gguf)(name, kind)
        contenders = [sash_engine(file)]
        for repack in (False, True) if IK_LLAMA_BENCH and not race.alone else ():
            arguments = {"program": IK_LLAMA_BENCH, "model": str(file), "repack": repack}
            title = "ik, repacked" if repack else "ik_llama.cpp"
            contenders.append(Contender(title, "engines:ik_llama", arguments))
        build = "avx2" if forced_path() == "avx2" else "native"
        llama = [] if race.alone else [peer_engine("llama.cpp", "llama", file, build=build)]
        case = {"prompt_tokens": length, "new_tokens": 64}
        with race.heat():
            if IK_LLAMA_BENCH:  # llama.cpp is then never the best peer, and one short turn will do
                turns = race.turns(contenders, case)
                turns |= race.turns(llama, case, rounds=1) if length < LONG else {}
            else:
                turns = race.turns(contenders + llama, case)
            share = share_of_bandwidth(race, file, length)
        rows = [{"Phase": phase} | rates_row(phase, turns) for phase in ("prefill", "decode")]
        rows[-1]["Of bandwidth"] = share
        race.table(f"{name}, {kind}, at {length:,}: tokens a second, and half their range", rows)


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
