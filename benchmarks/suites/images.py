"""A question about a photo, through each server: Gemma 3's tower, against llama.cpp's."""

import json
import math
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import SiglipVisionConfig, SiglipVisionModel

from benchmarks.gguf_files import ensure_gguf, with_inert_layers
from benchmarks.race import Race, with_spread
from benchmarks.suites.common import GEMMA, SASH
from benchmarks.worker import CORES, HOME, LLAMA, Contender
from sash.checkpoint import gguf

TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
TOWER |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14, "vision_use_head": False}
# Under the smallest decoder, nearly all of the time is the tower's.
WIDTHS = {"gemma-3-270m": 640, "gemma-3-4b": 2560}
_TEMPLATE = Path(gguf.__file__).with_name("templates") / "gemma3.jinja"


def run(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for name in race.chosen(WIDTHS) if GEMMA else ():  # which lends its tokenizer
        model, projector = Path(str(GEMMA)), _projector(WIDTHS[name])
        if name == "gemma-3-4b":
            model = with_inert_layers(ensure_gguf("gemma-3-4b-12-layers", "Q4_K_M"), 34, model)
        commands = {"Sash": [SASH, "serve", model, "--chat-template", _TEMPLATE]}
        if not race.alone:
            llama = [LLAMA / "native/llama-server", "-m", model, "-t", CORES, "-c", 4096]
            llama += ["--chat-template-file", _TEMPLATE, "--no-warmup"]
            commands["llama.cpp"] = llama
        contenders = [
            Contender(
                who, "server:photos", {"command": [*map(str, [*words, "--mmproj", projector])]}
            )
            for who, words in commands.items()
        ]
        with race.heat():
            turns = race.turns(contenders, {}, budget=math.inf)
        for who, figures in turns.items():
            rows.append({"Decoder": name, "Server": who})
            for title, key in (("New photo", "first"), ("Second question", "second")):
                rows[-1][title] = with_spread([turn[key] for turn in figures])
            rows[-1]["Peak MB"] = figures[-1]["peak_bytes"] / 1e6
    race.table("Seconds to the first token", rows)


def _projector(width: int) -> Path:
    """The tower of gemma-3-4b with random weights, in float16 as it is usually published."""
    if not (path := HOME / "models" / f"mmproj-{width}-F16.gguf").exists():
        (folder := path.with_suffix("")).mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        tower = SiglipVisionModel(SiglipVisionConfig(**TOWER)).state_dict()
        weights = {f"vision_tower.vision_model.{key}": x for key, x in tower.items()}
        weights["multi_modal_projector.mm_soft_emb_norm.weight"] = torch.zeros(1152)
        weights["multi_modal_projector.mm_input_projection_weight"] = torch.randn(1152, width) / 34
        save_file({key: x.bfloat16() for key, x in weights.items()}, folder / "model.safetensors")
        config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
        parts = {"text_config": {"hidden_size": width}, "vision_config": TOWER}
        (folder / "config.json").write_text(json.dumps(config | parts))
        pixels = dict.fromkeys(["image_mean", "image_std"], [0.5] * 3)
        (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
        command = [sys.executable, "convert_hf_to_gguf.py", folder, "--mmproj", "--outtype", "f16"]
        subprocess.run([*command, "--outfile", path], check=True, cwd=LLAMA / "source")
    return path
