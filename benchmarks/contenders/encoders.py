"""Encoders: from a list of texts to their vectors, tokenizing included."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.contenders.clock import peak_bytes
from benchmarks.worker import CORES, LLAMA, Figures

Embed = Callable[[list[str], int], Any]  # takes the texts, and the batch size of a peer that pads

_WORDS = "the old window of a house has two frames that slide up and down on cords".split()


def encoder(kind: str, model: str, dtype: str) -> Callable[..., Figures]:
    embed = _LOADERS[kind](Path(model), dtype)

    def measure(lengths: list[int], batch: int) -> Figures:
        # Each word is one token, and the tokenizer adds two.
        rng = random.Random(0)
        texts = [" ".join(["", *rng.choices(_WORDS, k=length - 2)]) for length in lengths]
        started = perf_counter()
        first = np.asarray(embed(texts, batch)[0], np.float64)
        rate = sum(lengths) / (perf_counter() - started)
        # A random projection of its direction, by which the suite sees that all do the same work.
        probe = first @ np.random.default_rng(0).normal(size=len(first)) / np.linalg.norm(first)
        return {"rate": rate, "probe": probe, "peak_bytes": peak_bytes()}

    measure([64, 32], 2)
    return measure


def _sash(folder: Path, dtype: str) -> Embed:
    import sash

    model = sash.Encoder(folder, dtype=dtype, device="cpu")
    return lambda texts, _: model.embed(texts)


def _sentence_transformers(folder: Path, dtype: str) -> Embed:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": dtype})
    return lambda texts, batch: model.encode(texts, batch_size=batch)


def _onnx_runtime(folder: Path, _: str) -> Embed:
    """torch's export of the model, in batches of like length, as sentence-transformers has them."""
    import onnxruntime
    from tokenizers import Tokenizer

    if not (file := folder / "model.onnx").exists():
        _export(folder, file)
    options, tokenizer = (
        onnxruntime.SessionOptions(),
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(file, options)
    tokenizer.enable_padding()

    def embed(texts: list[str], batch: int) -> list[Any]:
        order, vectors = sorted(range(len(texts)), key=lambda i: len(texts[i])), {}
        for start in range(0, len(order), batch):
            encodings = tokenizer.encode_batch([texts[i] for i in order[start : start + batch]])
            mask = np.array([encoding.attention_mask for encoding in encodings])
            ids = np.array([encoding.ids for encoding in encodings])
            (rows,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
            pooled = rows[:, 0] if _pooling(folder) == "cls" else (rows * mask[..., None]).sum(1)
            vectors.update(zip(order[start:], pooled, strict=False))
        return [vectors[index] for index in range(len(texts))]

    return embed


def _export(folder: Path, file: Path) -> None:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    names, axes = ("input_ids", "attention_mask"), dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    example = {name: torch.ones(2, 300, dtype=torch.long) for name in names}
    torch.onnx.export(model, (), file, kwargs=example, dynamic_shapes=dict.fromkeys(names, axes))


def _llama(file: Path, _: str) -> Embed:
    """Its server, with a batch that holds the longest text, as an encoder needs."""
    import httpx

    from benchmarks.contenders.server import start

    command = [LLAMA / "native/llama-server", "-m", file, "-t", CORES, "--embeddings"]
    command += ["-c", 8192, "-b", 8192, "-ub", 8192]
    command += ["--pooling", _pooling(file.with_name(file.name.rpartition("-")[0]))]
    _, url = start([*map(str, command)])

    def embed(texts: list[str], _: int) -> list[Any]:
        reply = httpx.post(
            f"{url}/v1/embeddings", json={"input": texts}, timeout=None, trust_env=False
        )
        return [item["embedding"] for item in reply.raise_for_status().json()["data"]]

    return embed


def _pooling(folder: Path) -> str:
    file = folder / "1_Pooling/config.json"
    return (
        "cls"
        if file.exists() and json.loads(file.read_text())["pooling_mode_cls_token"]
        else "mean"
    )


_LOADERS = {
    "sash": _sash,
    "sentence-transformers": _sentence_transformers,
    "onnx": _onnx_runtime,
    "llama": _llama,
}
