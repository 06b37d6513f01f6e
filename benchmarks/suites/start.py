"""What a user waits for: whole commands, with a model's real tokenizer and files in the cache."""

import sys

from benchmarks.checkpoints import checkpoint
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race
from benchmarks.suites.common import SASH
from benchmarks.worker import CORES, LLAMA, Contender

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A sash window is"

_TRANSFORMERS = """import sys; from transformers import pipeline
print(pipeline("text-generation", sys.argv[1])(sys.argv[2], max_new_tokens=1))"""


def run(race: Race) -> None:
    folder, file = checkpoint(MODEL), ensure_gguf(MODEL, "Q4_K_M")
    commands: dict[str, list] = {
        f"Sash, {kind}": [SASH, "generate", model, PROMPT, "--max-tokens", 1]
        for kind, model in (("safetensors", folder), ("Q4_K_M", file))
    }
    if not race.alone:
        commands["llama.cpp, Q4_K_M"] = [
            *(LLAMA / "native/llama-completion", "-m", file, "-p", PROMPT, "-n", 1, "-c", 2048),
            *("-t", CORES, "-no-cnv", "--no-warmup"),
        ]
        commands["transformers"] = [sys.executable, "-c", _TRANSFORMERS, folder, PROMPT]
    contenders = [
        Contender(name, "command:command", {"words": [*map(str, words)]})
        for name, words in commands.items()
    ]
    rows: list[dict[str, object]] = [
        {"Command": name, "Seconds": figures["seconds"], "Peak MB": figures["peak_bytes"] / 1e6}
        for name, figures in race.run(contenders, {}, repeats=2).items()
    ]
    race.table(f"{MODEL}: a whole command that writes one token", rows)
