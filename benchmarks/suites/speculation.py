"""Speculation. Gains are timed on trained weights: random ones repeat themselves."""

from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.gguf_files import ensure_gguf, with_inert_layers
from benchmarks.race import Race
from benchmarks.suites.common import GEMMA, llama_benches
from benchmarks.suites.start import MODEL as DRAFT
from benchmarks.tasks import openings, questions, tasks
from benchmarks.worker import Contender, Figures
from sash.engine.config import EngineConfig
from sash.engine.inputs import InputProcessor
from sash.engine.loading import read_model

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# With so many layers, its head is as large a share of its bytes as in these models.
INERT_LAYERS = {"1b": 68, "4b": 162}
GREEDY = {"temperature": 0, "max_tokens": 128}
PROSE = {"temperature": 1, "top_k": 64, "top_p": 0.95, "max_tokens": 192, "ignore_eos": True}

_OFF = "Sash, off"
# llama.cpp's settings, of which the fastest counts.
_LOOKUPS = [(3, 4), (6, 32)]  # the tokens to match, and to draft
_DRAFTS = [(3, 0.4), (8, 0.75)]  # the most tokens, and the least confidence


def greedy_tasks(race: Race) -> None:
    """Each task has one turn. `--quick` takes the tasks for tuning."""
    file, draft = ensure_gguf(MODEL, "Q4_K_M"), ensure_gguf(DRAFT, "Q8_0")
    inputs, peers = _inputs(file), _llama(file, draft, _LOOKUPS)
    rows = [
        {"Task": task.kind}
        | _turn(race, file, draft, peers, [[*inputs.chat(task.messages, {}).prompt]], GREEDY)
        for task in tasks(tuning=race.alone)
    ]
    means = {key: geometric_mean(row[key] for row in rows) for key in list(rows[0])[1:]}
    race.table(f"{MODEL}, Q4_K_M, greedy", [*rows, {"Task": "Geometric mean"} | means])


def prose(race: Race) -> None:
    """Medians over the prompts. `--quick` takes those for tuning."""
    file, draft = ensure_gguf(MODEL, "Q4_K_M"), ensure_gguf(DRAFT, "Q8_0")
    inputs, asked = _inputs(file), questions(tuning=race.alone)
    chats = [[*inputs.chat([{"role": "user", "content": text}], {}).prompt] for text in asked]
    cases: dict[str, tuple[Path, Path | None, list[list[int]]]] = {MODEL: (file, draft, chats)}
    if GEMMA:
        texts = [[*tokens] for tokens in map(_inputs(Path(GEMMA)).tokens, openings(race.alone))]
        cases["Gemma 3 270M"] = Path(GEMMA), None, texts
        for size, layers in INERT_LAYERS.items():
            cases[f"The {size}'s share"] = with_inert_layers(Path(GEMMA), layers), None, texts
    rows = []
    for name in race.chosen(cases):
        file, its_draft, prompts = cases[name]
        peers = _llama(file, its_draft, []) if its_draft else llama_benches(file)
        with race.heat():
            turns = [_turn(race, file, its_draft, peers, [prompt], PROSE) for prompt in prompts]
        rows.append({"Model": name} | {key: median(t[key] for t in turns) for key in turns[0]})
    race.table("Sampled prose", rows)


def without_gain(race: Race) -> None:
    """Where speculation has little to gain, and must not lose."""
    random_weights = ensure_gguf("gemma-3-1b", "Q4_K_M")
    cases = {"Random weights": (random_weights, 1, PROSE | {"max_tokens": 96})}
    if GEMMA:
        hot = PROSE | {"temperature": 3, "top_k": 0, "top_p": 1}
        cases["Temperature 3"] = Path(GEMMA), 1, hot
        for count in (4, 8, 16, 32):
            cases[f"{count} requests"] = Path(GEMMA), count, PROSE | {"max_tokens": 96}
    rows = []
    for name in race.chosen(cases):
        (file, count, options), texts = cases[name], openings(race.alone) * 6
        prompts = [[*range(10, 30)]] if file == random_weights else None
        prompts = prompts or [[*tokens] for tokens in map(_inputs(file).tokens, texts[:count])]
        with race.heat():
            turns = [_turn(race, file, None, [], prompts, options) for _ in range(5)]
        rows.append({"Case": name} | {key: median(t[key] for t in turns) for key in turns[0]})
    race.table("Speculation where it has little to gain", rows)


def _inputs(file: Path) -> InputProcessor:
    return read_model(EngineConfig(file))[2]()


def _turn(
    race: Race,
    file: Path,
    draft: Path | None,
    peers: list[Contender],
    prompts: list[list[int]],
    options: Figures,
) -> Figures:
    """Sash's rate without speculation, its gains with it, and its lead over the fastest peer."""
    modes = {_OFF: {"speculate": False}, "Default": {}}
    modes |= {"With the draft": {"draft": str(draft)}} if draft else {}
    sash = Contender("Sash", "speculation:sash_modes", {"model": str(file), "modes": modes})
    case = {"prompts": prompts, "options": options}
    ours = race.turns([sash], case, 1)["Sash"][0]
    if len({figures["text"] for figures in ours.values()}) > 1:
        raise AssertionError(f"speculation changed the reply to {prompts}")
    rates = {name: figures["decode"] for name, figures in ours.items()}
    row = {name: rate / rates[_OFF] for name, rate in rates.items()} | {_OFF: rates[_OFF]}
    if peers and not race.alone:
        # llama-bench takes only counts, and spends no time on sampling.
        counts = {"prompt_tokens": len(prompts[0]), "new_tokens": options["max_tokens"] // 2}
        theirs = race.once(peers, case if draft else counts)
        row["Best peer"] = max(figures["decode"] for figures in theirs.values())
        row["Lead"] = max(rates.values()) / row["Best peer"]
    return row


def _llama(file: Path, draft: Path, lookups: list[tuple[int, int]]) -> list[Contender]:
    def lookup(matched: int, drafted: int) -> list[str]:
        flag = "--spec-ngram-simple-size"
        return [f"{flag}-n", str(matched), f"{flag}-m", str(drafted)]

    modes = {"off": []}
    for sizes in lookups:
        modes[f"lookup {sizes}"] = ["--spec-type", "ngram-simple", *lookup(*sizes)]
    for most, least in _DRAFTS:
        flags = ["--spec-type", "ngram-simple,draft-simple", *lookup(4, 16), "-md", str(draft)]
        flags += ["--spec-draft-n-max", str(most), "--spec-draft-p-min", str(least)]
        modes[f"draft {most, least}"] = flags
    return [
        Contender(name, "speculation:llama_server", {"model": str(file), "flags": flags})
        for name, flags in modes.items()
    ]
