"""What a user waits for: whole commands, with a model's real tokenizer and files in the cache."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.gguf_files import quantized
from benchmarks.race import Race
from benchmarks.suites.common import VLLM_ENVIRONMENT
from benchmarks.worker import HOME, PEER_PYTHON, Contender

MODELS = ("google/gemma-3-270m", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "A sash window is"
SASH = Path(sys.executable).with_name("sash")
LLAMA = HOME / "llama"

_FILES = ("tokenizer.json", "tokenizer_config.json", "model.safetensors", "config.json")
_TRANSFORMERS = """import sys; from transformers import pipeline
print(pipeline("text-generation", sys.argv[1])(sys.argv[2], max_new_tokens=1))"""
_VLLM = """import sys; from vllm import LLM, SamplingParams
print(LLM(sys.argv[1], max_model_len=2048).generate(sys.argv[2], SamplingParams(max_tokens=1)))"""


def run(race: Race) -> None:
    for name in MODELS:
        folder = _downloaded(name)
        generate = [SASH, "generate", folder, PROMPT, "--max-tokens", 1]
        commands = {"Sash": generate, "Sash, int4": [*generate, "--quantize", "int4"]}
        if not race.alone:
            commands["Sash, Q4_K_M"] = [*generate[:2], real_gguf(name, "Q4_K_M"), *generate[3:]]
            for kind in ("BF16", "Q4_K_M"):
                commands[f"llama.cpp, {kind}"] = [
                    *(LLAMA / "native/llama-completion", "-m", real_gguf(name, kind), "-p", PROMPT),
                    *("-n", 1, "-c", 2048, "-t", len(os.sched_getaffinity(0))),
                    *("-no-cnv", "--no-warmup"),
                ]
            commands["transformers"] = [sys.executable, "-c", _TRANSFORMERS, folder, PROMPT]
            commands["vLLM"] = [PEER_PYTHON, "-c", _VLLM, folder, PROMPT]
        _compare(race, f"{name}: a whole command that writes one token", commands)
    plan = [SASH, "plan", MODELS[-1], "--context", "2k"]
    _compare(race, "Commands that load no weights", {"--help": [SASH, "--help"], "plan": plan})


def _compare(race: Race, title: str, commands: dict[str, list]) -> None:
    contenders = [
        Contender(
            name,
            "command:command",
            {"words": [*map(str, words)]},
            environment=VLLM_ENVIRONMENT if name == "vLLM" else {},
        )
        for name, words in commands.items()
    ]
    with race.heat():
        medians = race.run(contenders, {}, repeats=3)
    rows: list[dict[str, object]] = [
        {"Command": name, "Seconds": figures["seconds"], "Peak MB": figures["peak_bytes"] / 1e6}
        for name, figures in medians.items()
    ]
    race.table(title, rows)


def _downloaded(name: str) -> Path:
    folder = HOME / "models" / name
    for file in _FILES:
        if not (folder / file).exists():
            hf_hub_download(name, file, local_dir=folder)
    return folder


def real_gguf(name: str, kind: str) -> Path:
    folder = _downloaded(name)
    converter = [PEER_PYTHON, LLAMA / "source/convert_hf_to_gguf.py", folder, "--outtype", "bf16"]
    return quantized(
        folder, kind, lambda path: subprocess.run([*converter, "--outfile", path], check=True)
    )
