"""Speculation, on trained weights only: random ones repeat themselves, and flatter any drafter."""

from pathlib import Path
from statistics import geometric_mean

from benchmarks.race import Medians, Race
from benchmarks.suites.start import MODELS, real_gguf
from benchmarks.tasks import PROSE, Task, tasks
from benchmarks.worker import Contender, Figures
from sash.engine.config import EngineConfig
from sash.engine.loading import read_model

SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CASES = [(SMOL, "BF16"), (SMOL, "Q4_K_M"), (MODELS[0], "Q4_K_M")]
NEW_TOKENS, CLIENTS = 128, 32

_OFF = "Sash, off"
# llama.cpp's settings, of which each task counts the fastest.
_LOOKUPS = [(3, 4), (3, 16), (6, 32)]  # the tokens to match, and to draft
_DRAFTS = [(3, 0.4), (8, 0.75)]  # the most tokens, and the least confidence


def run(race: Race) -> None:
    """Each task has one turn. `--quick` takes the tasks for tuning."""
    for name, kind in race.chosen(CASES):
        file = real_gguf(name, kind)
        draft = real_gguf(MODELS[1], "Q8_0") if name == SMOL else None
        ours, peers = _sash(file, draft), [] if race.alone else _llama(file, draft)
        encode = read_model(EngineConfig(file))[2]()

        def prompt(task: Task, encode=encode) -> list[int]:
            if encode.tokenizer.templates:
                return list(encode.chat(task.messages, {}).prompt)
            return list(encode.tokens("".join(f"{m['content']}\n\n" for m in task.messages)))

        def modes(case: Figures, ours=ours) -> Medians:
            return race.turns([ours], case, 1)[ours.name][0]

        rows: list[dict[str, object]] = []
        with race.heat():
            for task in tasks(tuning=race.alone):
                case = {"prompts": [prompt(task)], "new_tokens": NEW_TOKENS}
                rows.append({"Task": task.kind} | _row(modes(case), race.once(peers, case)))
            prose = [task for t in (True, False) for task in tasks(t) if task.kind in PROSE]
            prompts = [[*prompt(prose[n % 4]), 300 + n] for n in range(CLIENTS)]
            many = modes({"prompts": prompts, "new_tokens": 48, "only": [_OFF, "Default"]})
        ratios = [key for key in ("Default", "With the draft", "Lead") if key in rows[0]]
        means = {key: geometric_mean(row[key] for row in rows[:7]) for key in ratios}
        rows += [{"Task": "Geometric mean of seven"} | means]
        rows += [{"Task": f"{CLIENTS} at once"} | _row(many, {})]
        race.table(f"{name}, {kind}: tokens a second without speculation, and gains", rows)


def _sash(file: Path, draft: Path | None) -> Contender:
    modes = {_OFF: {"speculate": False}, "Default": {}}
    modes |= {"With the draft": {"draft": str(draft)}} if draft else {}
    return Contender("Sash", "speculation:sash_modes", {"model": str(file), "modes": modes})


def _llama(file: Path, draft: Path | None) -> list[Contender]:
    def lookup(matched: int, drafted: int) -> list[str]:
        flag = "--spec-ngram-simple-size"
        return [f"{flag}-n", str(matched), f"{flag}-m", str(drafted)]

    modes = {"off": []}
    for sizes in _LOOKUPS:
        modes[f"lookup {sizes}"] = ["--spec-type", "ngram-simple", *lookup(*sizes)]
    for most, least in _DRAFTS if draft else ():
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
