"""Whole models, beside the peers and beside what the machine allows."""

import json
from pathlib import Path

from benchmarks.checkpoints import checkpoint, hollow
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Medians, Race
from benchmarks.suites.common import LIMITS, LONG, peer_engine, peers, sash_engine
from benchmarks.worker import Contender
from sash.checkpoint.open import open_checkpoint
from sash.kernels.paths import available_paths
from sash.model.config import read_spec
from sash.model.spec import ModelSpec

MODELS = ("gemma-3-270m", "gemma-3-1b")
GPT_NEO = "EleutherAI/gpt-neo-125m"
SHORT, MEDIUM = 32, 2048
NEW_TOKENS = 48


def run(race: Race) -> None:
    for name in MODELS:
        folder = checkpoint(name)
        contenders = [sash_engine(folder)]
        if not race.alone:
            ensure_gguf(name)
            contenders += peers(folder)
        _compare(race, name, folder, contenders, [SHORT, MEDIUM, LONG], element_bytes=2)
        if "avx2" in available_paths()[1:]:
            contenders = [sash_engine(folder, SASH_KERNEL="avx2")]
            if not race.alone:
                contenders.append(peer_engine("llama.cpp", "llama", folder, build="avx2"))
            _compare(
                race, f"{name} on AVX2", folder, contenders, [SHORT, MEDIUM], element_bytes=None
            )
    contenders = [sash_engine(GPT_NEO)]
    if not race.alone:  # neither vLLM nor llama.cpp has this family
        contenders.append(peer_engine("transformers", "transformers", GPT_NEO))
    _compare(
        race, "gpt-neo-125m in float32", GPT_NEO, contenders, [SHORT, 2000], element_bytes=None
    )


def overhead(race: Race) -> None:
    """A model with next to no weights spends its decode step on Python and the calls alone."""
    rows: list[dict[str, object]] = []
    for name in MODELS:
        contenders = [sash_engine(checkpoint(name)), sash_engine(hollow(name), "Hollow")]
        with race.heat():
            medians = race.run(
                contenders, {"prompt_tokens": SHORT, "new_tokens": NEW_TOKENS}, repeats=2
            )
        step, bare = (1e3 / medians[who]["decode"] for who in ("Sash", "Hollow"))
        rows.append({"Model": name, "Step": step, "Hollow": bare, "Share": f"{bare / step:.1%}"})
    race.table("A decode step, and the same layers with next to no weights, ms", rows)


def _compare(
    race: Race,
    title: str,
    model: Path | str,
    contenders: list[Contender],
    lengths: list[int],
    element_bytes: int | None,
) -> None:
    """The machine's limits are for bfloat16 on its best path; None leaves them out."""
    spec = read_spec(json.loads((open_checkpoint(model).source.folder / "config.json").read_text()))
    rows: list[dict[str, object]] = []
    latest: Medians = {}
    with race.heat():
        for length in lengths:
            case = {"prompt_tokens": length, "new_tokens": NEW_TOKENS}
            measured = [LIMITS, *contenders] if element_bytes else contenders
            medians = race.run(measured, case, repeats=2 if length == SHORT else 1)
            limits = {}
            if element_bytes:
                machine = medians.pop("machine")
                limits["prefill"] = length * machine["flops_per_second"] / _cone_flops(spec, length)
                limits["decode"] = machine["bytes_per_second"] / (
                    spec.weight_bytes("bfloat16") + spec.topology.cache_bytes(length, element_bytes)
                )
            for phase in ("decode",) if length == SHORT else ("prefill", "decode"):
                rows.append(_row(f"{phase.title()}, {length:,}", phase, medians, limits.get(phase)))
            latest |= medians
            if length == MEDIUM:
                contenders = [
                    contender
                    for contender in contenders
                    if _is_competitive(contender.name, medians)
                ]
    peaks = {name: figures["peak_bytes"] / 1e6 for name, figures in latest.items()}
    if element_bytes:
        held = spec.weight_bytes("bfloat16") + spec.topology.cache_bytes(length, element_bytes)
        peaks["Machine's limit"] = held / 1e6
    rows.append({"Case": "Peak memory, MB"} | peaks)
    race.table(f"{title}, tokens a second", rows)


def _is_competitive(name: str, medians: Medians) -> bool:
    """A peer that is far behind another would spend up to an hour on the long prompt."""
    others = [figures for other, figures in medians.items() if other != "Sash"]
    return name == "Sash" or any(
        medians[name][phase] >= share * max(peer[phase] for peer in others)
        for phase, share in (("prefill", 1 / 3), ("decode", 3 / 4))
    )


def _row(case: str, phase: str, medians: Medians, limit: float | None) -> dict[str, object]:
    rates = {name: figures[phase] for name, figures in medians.items()}
    row: dict[str, object] = {"Case": case, **rates}
    if others := [rate for name, rate in rates.items() if name != "Sash"]:
        row["Lead"] = rates["Sash"] / max(others)
    if limit:
        row |= {"Machine's limit": limit, "Share": f"{rates['Sash'] / limit:.0%}"}
    return row


def _cone_flops(spec: ModelSpec, length: int) -> int:
    total = spec.vocabulary * spec.hidden_size
    for index, rows in enumerate(spec.topology.cone(length, length - 1)):
        layer, (for_queries, for_keys) = spec.layers[index], spec.layer_weights(index)
        pairs = layer.window.pairs(length) - layer.window.pairs(rows.queries)
        total += for_queries * (length - rows.queries) + for_keys * (length - rows.writes)
        total += 2 * pairs * layer.heads * layer.head_size
    return 2 * total
