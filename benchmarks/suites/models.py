"""Whole models: every engine on the same weights, and decode beside the memory's bandwidth."""

from pathlib import Path
from statistics import median

from benchmarks.checkpoints import checkpoint, for_openvino
from benchmarks.gguf_files import ensure_gguf, with_inert_layers
from benchmarks.race import Race, with_spread
from benchmarks.suites.common import TORCH_DTYPE, VLLM_PYTHON, engine, llama_benches, reader
from benchmarks.worker import Contender

SHORT, LONG, NEW_TOKENS = 2048, 32_000, 64
CASES = [
    ("gemma-3-1b", "Q4_0", SHORT),
    ("gemma-3-1b", "Q4_K_M", SHORT),
    ("gemma-3-1b", "Q8_0", SHORT),
    ("gemma-3-1b", "BF16", SHORT),
    ("gemma-3-4b-12-layers", "Q4_0", SHORT),
    ("gemma-3-4b-12-layers", "Q4_K_M", SHORT),
    ("gemma-4-e2b", "Q4_K_M", SHORT),
    ("gpt-oss-4-layers", "MXFP4_MOE", SHORT),
    ("gemma-3-1b", "Q4_K_M", LONG),
    ("gemma-3-4b-12-layers", "Q4_K_M", LONG),
]
# Twelve layers end in a global one, unlike the whole model, whose last four are local.
LONG_LAYERS = {"gemma-3-4b-12-layers": 16}


def run(race: Race) -> None:
    tables: dict[str, list[dict[str, object]]] = {"prefill": [], "decode": []}
    for name, kind, prompt in race.chosen(CASES):
        file, case = ensure_gguf(name, kind), {"prompt_tokens": prompt, "new_tokens": NEW_TOKENS}
        if prompt == LONG and name in LONG_LAYERS:
            file = with_inert_layers(file, LONG_LAYERS[name])
        with race.heat():
            peers = [] if race.alone else _peers(file, name, kind, prompt)
            turns = race.turns([engine("Sash", "sash", file), *peers], case)
            share = _share_of_bandwidth(race, file) if prompt == SHORT else ""
        for phase, rows in tables.items():
            rates = {who: [turn[phase] for turn in its] for who, its in turns.items()}
            row = {"Model": f"{name}, {kind}", "Prompt": prompt}
            rows.append(row | {who: with_spread(its) for who, its in rates.items()})
            if peers:
                rows[-1]["Lead"] = median(rates.pop("Sash")) / max(map(median, rates.values()))
        tables["decode"][-1]["Of bandwidth"] = share
    for phase, rows in tables.items():
        race.table(f"Tokens a second in {phase}", rows)


def _peers(file: Path, name: str, kind: str, prompt: int) -> list[Contender]:
    peers = llama_benches(file)
    if prompt == LONG:  # all of them would take hours
        return [peer for peer in peers if peer.name == "ik, repacked"] or peers
    if kind == "BF16":
        names = ["transformers", *["vLLM"] * bool(VLLM_PYTHON)]
        peers += [engine(who, who.lower(), checkpoint(name), dtype=TORCH_DTYPE) for who in names]
    elif kind != "Q8_0" and (folder := for_openvino(name)):
        peers.append(engine("OpenVINO", "openvino", folder))
    return peers


def _share_of_bandwidth(race: Race, file: Path) -> str:
    """The median, and half the range between the quartiles."""
    contender = reader("share", "decode_share", model=str(file))
    figures = race.once([contender], {"prompt_tokens": SHORT, "new_tokens": 60})["share"]
    return f"{figures['share']:.0%} ±{figures['spread']:.0%}"
