"""Quantized weights: speed against llama.cpp, and speed and memory of full-size models."""

from benchmarks.checkpoints import SHAPES, checkpoint, ensure_gguf
from benchmarks.race import Race
from benchmarks.suites.common import LIMITS, peer_engine
from benchmarks.worker import Contender
from sash.model.config import read_spec

MODEL = "gemma-3-1b"
PEERS = {"int8": "Q8_0", "int4": "Q4_0"}


def against_llama_cpp(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for quant_type, gguf_type in PEERS.items():
        contenders = [peer_engine("Sash", "sash", checkpoint(MODEL), quantize=quant_type)]
        if not race.alone:
            contenders.append(
                peer_engine("llama.cpp", "llama", ensure_gguf(MODEL, gguf_type), build="native")
            )
        with race.heat():
            medians = race.run([LIMITS, *contenders], {"prompt_tokens": 2048, "new_tokens": 96})
        spec, machine = read_spec(SHAPES[MODEL]).quantized(quant_type, None), medians.pop("machine")
        read = spec.weight_bytes("bfloat16") + spec.topology.cache_bytes(2048, 2)
        for phase in ("prefill", "decode"):
            rates = {name: figures[phase] for name, figures in medians.items()}
            rows.append({"Case": f"{quant_type} and {gguf_type}, {phase}", **rates})
            if not race.alone:
                rows[-1]["Lead"] = rates["Sash"] / rates["llama.cpp"]
        rows[-1]["Of bandwidth"] = f"{rates['Sash'] * read / machine['bytes_per_second']:.0%}"
    race.table(f"{MODEL} at 2,048 tokens, tokens a second", rows)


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
