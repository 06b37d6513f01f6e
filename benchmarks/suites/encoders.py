"""Embedding texts, against sentence-transformers, ONNX Runtime and llama.cpp."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints import checkpoint
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race
from benchmarks.suites.common import TORCH_DTYPE
from benchmarks.worker import OPENVINO, Contender

# With the files of their modules.
MODELS = {
    "ibm-granite/granite-embedding-small-english-r2": [
        "modules.json",
        "1_Pooling/config.json",
        "sentence_bert_config.json",
    ],
    "answerdotai/ModernBERT-base": [],
}
# The lengths, and the peers' batch size. Sorted batches of a large corpus have little padding, so
# in this small one they are only pairs.
CASES = {
    "64": ([64] * 32, 32),
    "512": ([512] * 4, 4),
    "16 to 2,048": ([round(16 * 2 ** (index * 7 % 15 / 2)) for index in range(15)], 2),
    "8,192": ([8192], 1),
}
_ALLOWED_GAP = 0.05  # between probes, whose spread over unrelated vectors is 1


def run(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for model, files in MODELS.items():
        if not (cases := race.chosen((model, name) for name in CASES)):
            continue
        for file in files:
            hf_hub_download(model, file, local_dir=checkpoint(model))
        _drop_head(checkpoint(model) / "model.safetensors")
        with race.heat():
            for _, name in cases:
                lengths, batch = CASES[name]
                results = race.run(_contenders(race, model), {"lengths": lengths, "batch": batch})
                ours, *peers = results.values()
                if any(abs(peer["probe"] - ours["probe"]) > _ALLOWED_GAP for peer in peers):
                    raise AssertionError(f"the vectors differ: {results}")
                rows.append({"Model": model.partition("/")[2], "Tokens": name})
                rows[-1] |= {who: figures["rate"] for who, figures in results.items()}
                if peers:
                    rows[-1]["Lead"] = ours["rate"] / max(peer["rate"] for peer in peers)
                rows[-1]["Sash's MB"] = ours["peak_bytes"] / 1e6
    race.table(f"Embedding in {TORCH_DTYPE}, tokens a second", rows)


def _drop_head(file: Path) -> None:
    """llama.cpp's converter refuses the head for masked tokens, which no contender uses."""
    if "decoder.bias" in (weights := load_file(file)):
        body = {name: x.clone() for name, x in weights.items() if name.startswith("model.")}
        save_file(body, file, {"format": "pt"})


def _contenders(race: Race, model: str) -> list[Contender]:
    def one(name: str, kind: str, path: Path, dtype: str = TORCH_DTYPE) -> Contender:
        python = str(OPENVINO / "python") if kind == "onnx" else sys.executable
        arguments = {"kind": kind, "model": str(path), "dtype": dtype}
        return Contender(name, "encoders:encoder", arguments, python)

    folder = checkpoint(model)
    contenders = [one("Sash", "sash", folder)]
    if not race.alone:
        file = ensure_gguf(model, "F32" if TORCH_DTYPE == "float32" else "BF16")
        contenders += [
            one("sentence-transformers", "sentence-transformers", folder),
            one("ONNX Runtime", "onnx", folder, "float32"),  # its CPU provider has no bfloat16
            one("llama.cpp", "llama", file),
        ]
    return contenders
