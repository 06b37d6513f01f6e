"""Whole models, beside the peers and beside what the machine allows."""

from pathlib import Path

from benchmarks.checkpoints import checkpoint
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race
from benchmarks.suites.common import peer_engine, peers, sash_engine
from benchmarks.suites.rates import (
    between_limits,
    rates_row,
    share_of_arithmetic,
    share_of_bandwidth,
)
from benchmarks.worker import Contender
from sash.checkpoint.open import open_checkpoint
from sash.model.config import spec_of

GEMMA = "gemma-3-1b"
GPT_NEO = "EleutherAI/gpt-neo-125m"
SHORT, MEDIUM = 32, 2048
NEW_TOKENS = 48


def run(race: Race) -> None:
    for name in race.chosen([GEMMA, GPT_NEO]):
        if name == GPT_NEO:  # neither vLLM nor llama.cpp has this family
            others = [peer_engine("transformers", "transformers", name)]
            _compare(race, "gpt-neo-125m in float32", name, others, [SHORT, 2000], shares=False)
        else:
            ensure_gguf(name)
            _compare(race, name, checkpoint(name), peers(checkpoint(name)), [SHORT, MEDIUM])


def _compare(
    race: Race,
    title: str,
    model: Path | str,
    others: list[Contender],
    lengths: list[int],
    shares: bool = True,
) -> None:
    """The shares are of the machine's limits in bfloat16."""
    spec, others = spec_of(open_checkpoint(model)), [] if race.alone else others
    rows: list[dict[str, object]] = []
    peaks: dict[str, object] = {"Case": "Peak memory, MB"}
    with race.heat():
        for length in lengths:
            case = {"prompt_tokens": length, "new_tokens": NEW_TOKENS}
            turns = race.turns([*between_limits(sash_engine(model)), *others], case)
            if length > SHORT:
                rows.append({"Case": f"Prefill, {length:,}"} | rates_row("prefill", turns))
                rows[-1]["Share"] = share_of_arithmetic(turns, spec, length) if shares else ""
            rows.append({"Case": f"Decode, {length:,}"} | rates_row("decode", turns))
            if shares and length > SHORT:
                rows[-1]["Share"] = share_of_bandwidth(race, model, length)
            for name in ("Sash", *(peer.name for peer in others)):
                peaks[name] = turns[name][-1]["peak_bytes"] / 1e6
    race.table(f"{title}: tokens a second, and half their range", [*rows, peaks])
