"""Whole models: every engine on the same weights, and decode beside the memory's bandwidth."""

from pathlib import Path
from statistics import median

from benchmarks.checkpoints import checkpoint
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race, with_spread
from benchmarks.suites.common import TORCH_DTYPE, engine, llama_benches, reader
from benchmarks.worker import Contender

CASES = [
    ("gemma-3-1b", "Q4_0"),
    ("gemma-3-1b", "Q4_K_M"),
    ("gemma-3-1b", "Q8_0"),
    ("gemma-3-1b", "BF16"),
    ("gemma-3-4b-12-layers", "Q4_K_M"),
    ("gpt-oss-4-layers", "MXFP4_MOE"),
]
PROMPT, NEW_TOKENS = 2048, 64


def run(race: Race) -> None:
    tables: dict[str, list[dict[str, object]]] = {"prefill": [], "decode": []}
    for name, kind in race.chosen(CASES):
        file, case = ensure_gguf(name, kind), {"prompt_tokens": PROMPT, "new_tokens": NEW_TOKENS}
        with race.heat():
            peers = [] if race.alone else _peers(file, checkpoint(name) if kind == "BF16" else None)
            turns = race.turns([engine("Sash", "sash", file), *peers], case)
            share = _share_of_bandwidth(race, file)
        for phase, rows in tables.items():
            rates = {who: [turn[phase] for turn in its] for who, its in turns.items()}
            rows.append(
                {"Model": f"{name}, {kind}"} | {w: with_spread(r) for w, r in rates.items()}
            )
            if peers:
                rows[-1]["Lead"] = median(rates.pop("Sash")) / max(map(median, rates.values()))
        tables["decode"][-1]["Of bandwidth"] = share
    for phase, rows in tables.items():
        race.table(f"Tokens a second in {phase}, with a prompt of {PROMPT:,}", rows)


def _peers(file: Path, folder: Path | None) -> list[Contender]:
    """`folder` has the same weights, for the engines that read no GGUF."""
    peers = llama_benches(file)
    if folder:
        peers += [
            engine(name, name.lower(), folder, dtype=TORCH_DTYPE)
            for name in ("vLLM", "transformers")
        ]
    return peers


def _share_of_bandwidth(race: Race, file: Path) -> str:
    """The median, and half the range between the quartiles."""
    contender = reader("share", "decode_share", model=str(file))
    figures = race.once([contender], {"prompt_tokens": PROMPT, "new_tokens": 60})["share"]
    return f"{figures['share']:.0%} ±{figures['spread']:.0%}"
