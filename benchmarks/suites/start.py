"""What a user waits for: whole commands, with a model's real tokenizer."""

import sys
from pathlib import Path

from benchmarks.checkpoints import checkpoint
from benchmarks.gguf_files import ensure_gguf, with_inert_layers
from benchmarks.race import Race
from benchmarks.suites.common import GEMMA, SASH
from benchmarks.worker import CORES, LLAMA, Contender

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A sash window is"

_TRANSFORMERS = """import sys; from transformers import pipeline
print(pipeline("text-generation", sys.argv[1])(sys.argv[2], max_new_tokens=1))"""


def run(race: Race) -> None:
    folder, file = checkpoint(MODEL), ensure_gguf(MODEL, "Q4_K_M")
    small = {"Sash, safetensors": _sash(folder)} | _commands(race, file)
    if not race.alone:
        small["transformers"] = [sys.executable, "-c", _TRANSFORMERS, folder, PROMPT]
    cases = [(MODEL, small, "")]
    if GEMMA:  # which lends its tokenizer
        large = with_inert_layers(ensure_gguf("gemma-3-4b-12-layers", "Q4_K_M"), 34, Path(GEMMA))
        for name, uncached in (("gemma-3-4b", ""), ("gemma-3-4b, from the disk", str(large))):
            cases.append((name, _commands(race, large), uncached))
    rows: list[dict[str, object]] = []
    for model, commands, uncached in race.chosen(cases):
        contenders = [
            Contender(name, "command:command", {"words": [*map(str, words)]})
            for name, words in commands.items()
        ]
        with race.heat():
            medians = race.run(contenders, {"uncached": uncached}, repeats=2)
        for name, figures in medians.items():
            rows.append({"Model": model, "Command": name, "Seconds": figures["seconds"]})
            rows[-1]["Peak MB"] = figures["peak_bytes"] / 1e6
    race.table("A whole command that writes one token", rows)


def _commands(race: Race, file: Path) -> dict[str, list[object]]:
    llama = [LLAMA / "native/llama-completion", "-m", file, "-p", PROMPT, "-n", 1, "-c", 2048]
    llama += ["-t", CORES, "-no-cnv", "--no-warmup"]
    peers = {"llama.cpp": llama, "llama.cpp, not repacked": [*llama, "--no-repack"]}
    return {"Sash": _sash(file)} | ({} if race.alone else peers)


def _sash(model: Path) -> list[object]:
    return [SASH, "generate", model, PROMPT, "--max-tokens", 1]
