"""Speculation, on trained weights only: random ones repeat themselves, and flatter any drafter."""

from pathlib import Path
from statistics import geometric_mean

from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Medians, Race
from benchmarks.suites.start import MODEL as DRAFT
from benchmarks.tasks import tasks
from benchmarks.worker import Contender
from sash.engine.config import EngineConfig
from sash.engine.loading import read_model

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NEW_TOKENS = 128

_OFF = "Sash, off"
# llama.cpp's settings, of which each task counts the fastest.
_LOOKUPS = [(3, 4), (3, 16), (6, 32)]  # the tokens to match, and to draft
_DRAFTS = [(3, 0.4), (8, 0.75)]  # the most tokens, and the least confidence


def run(race: Race) -> None:
    """Each task has one turn. `--quick` takes the tasks for tuning."""
    file, draft = ensure_gguf(MODEL, "Q4_K_M"), ensure_gguf(DRAFT, "Q8_0")
    ours, peers = _sash(file, draft), [] if race.alone else _llama(file, draft)
    inputs, rows = read_model(EngineConfig(file))[2](), list[dict[str, object]]()
    for task in tasks(tuning=race.alone):
        case = {"prompt": list(inputs.chat(task.messages, {}).prompt), "new_tokens": NEW_TOKENS}
        modes = race.turns([ours], case, 1)[ours.name][0]
        rows.append({"Task": task.kind} | _row(modes, race.once(peers, case)))
    ratios = [key for key in ("Default", "With the draft", "Lead") if key in rows[0]]
    rows.append(
        {"Task": "Geometric mean"} | {k: geometric_mean(r[k] for r in rows) for k in ratios}
    )
    race.table(f"{MODEL}, Q4_K_M: tokens a second without speculation, and gains", rows)


def _sash(file: Path, draft: Path) -> Contender:
    modes = {_OFF: {"speculate": False}, "Default": {}, "With the draft": {"draft": str(draft)}}
    return Contender("Sash", "speculation:sash_modes", {"model": str(file), "modes": modes})


def _llama(file: Path, draft: Path) -> list[Contender]:
    def lookup(matched: int, drafted: int) -> list[str]:
        flag = "--spec-ngram-simple-size"
        return [f"{flag}-n", str(matched), f"{flag}-m", str(drafted)]

    modes = {"off": []}
    for sizes in _LOOKUPS:
        modes[f"lookup {sizes}"] = ["--spec-type", "ngram-simple", *lookup(*sizes)]
    for most, least in _DRAFTS:
        flags = ["--spec-type", "ngram-simple,draft-simple", *lookup(4, 16), "-md", str(draft)]
        flags += ["--spec-draft-n-max", str(most), "--spec-draft-p-min", str(least)]
        modes[f"draft {most, least}"] = flags
    return [
        Contender(
            f"llama.cpp, {name}", "speculation:llama_server", {"model": str(file), "flags": flags}
        )
        for name, flags in modes.items()
    ]


def _row(ours: Medians, peers: Medians) -> dict[str, object]:
    plain = ours[_OFF]["decode"]
    row: dict[str, object] = {name: values["decode"] / plain for name, values in ours.items()}
    row |= {_OFF: plain} | {name: values["decode"] for name, values in peers.items()}
    if peers:
        best = [max(values["decode"] for values in side.values()) for side in (ours, peers)]
        row["Lead"] = best[0] / best[1]
    sides = {"Sash": ours, "llama.cpp": peers}
    changed = [who for who, side in sides.items() if len({v["text"] for v in side.values()}) > 1]
    return row | {"Text changed in": ", ".join(changed)}
