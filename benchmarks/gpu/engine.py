"""The engine against transformers, on random weights that are made on the GPU and never stored."""

import json
import random
import tempfile
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import save_file

import sash
from benchmarks.checkpoints import SHAPES
from benchmarks.gpu import cases
from benchmarks.gpu.cases import DEVICE, DTYPE, SMALL
from sash.kernels.torch_arrays import TorchArrays

_TINY = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 64}
_TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
_MISTRAL = {"model_type": "mistral"}  # whose defaults are the 7B's
MODELS = {"mistral-7b": _MISTRAL, "gemma-3-1b": SHAPES["gemma-3-1b"]}
MODELS = {"Small": _MISTRAL | _TINY} if SMALL else MODELS
NEW_TOKENS = 3 if SMALL else 64
# The batch, and each prompt's tokens.
CASES = [(2, 9)] if SMALL else [(1, 32_700), (1, 512), (16, 512), (64, 512)]
SAMPLING = {"greedy": {"temperature": 0}, "sampled": {"temperature": 1, "top_k": 64, "top_p": 0.95}}
_PEER_CHUNK = 4 if SMALL else 4096  # with it, transformers' mask is not quadratic
# In the log-probabilities, as a share of their spread over the vocabulary.
_ALLOWED_ERROR = 0.15


def race() -> None:
    for name in MODELS:
        with torch.device(DEVICE):
            config = transformers.AutoConfig.for_model(**MODELS[name])
            torch.manual_seed(0)
            peer = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
        llm = _with_weights_of(peer, config.to_dict())
        columns = [
            f"{part}, {who}" for part in ("Prefill", "Decode") for who in ("Sash", "transformers")
        ]
        cases.print_heading(
            f"{name}'s shape, tokens a second", "Batch", "Prompt", "Tokens", *columns
        )
        for batch, length in CASES:
            rng = random.Random(batch)
            prompts = [rng.choices(range(3, config.vocab_size), k=length) for _ in range(batch)]
            for kind, options in SAMPLING.items():
                if kind == "greedy" or length <= 512:
                    ours, theirs = _sash(llm, peer, prompts, options), _peer(peer, prompts, options)
                    cases.print_row(batch, length, kind, ours[0], theirs[0], ours[1], theirs[1])
        del llm, peer


def _with_weights_of(peer: torch.nn.Module, config: dict[str, Any]) -> sash.LLM:
    weights = peer.state_dict()
    if peer.config.tie_word_embeddings:
        del weights["lm_head.weight"]

    class OnDevice:
        """In place of a checkpoint's tensors."""

        def __init__(self, *_: object) -> None:
            self.reading, self.format = nullcontext, lambda _: str(DTYPE).removeprefix("torch.")

        def __contains__(self, name: str) -> bool:
            return name in weights

        def vector(self, name: str, size: int) -> object:
            return weights[name].float().cpu().numpy()

        def part(self, name: str, shape: object, rows: slice) -> torch.Tensor:
            return weights[name][rows]

    def load(arrays: TorchArrays, x: Any, from_host: Any = TorchArrays.from_host) -> torch.Tensor:
        return x if isinstance(x, torch.Tensor) else from_host(arrays, x)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch("sash.model.open.Tensors", OnDevice),
        patch.object(TorchArrays, "from_host", load),
    ):
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file({"unused": torch.zeros(1)}, Path(folder, "model.safetensors"))
        budget = 10**7 if SMALL else 8 * 10**9  # the peer needs room too
        return sash.LLM(folder, device=DEVICE, dtype=DTYPE, kv_budget=budget, reuse=False)


def _sash(
    llm: sash.LLM, peer: torch.nn.Module, prompts: list[list[int]], options: dict[str, Any]
) -> tuple[float, float]:
    """The second of two runs, since the first compiles and captures."""
    for _ in range(2):
        ids, tokens, seconds, decoded = [], [], [0.0, 0.0], 0
        for request in llm.inputs.text(
            prompts, options | {"max_tokens": NEW_TOKENS, "ignore_eos": True}
        ):
            llm.engine.add(request)
            ids.append(request.id)
        while any(llm.engine.stats()[:2]):
            started = perf_counter()
            updates = llm.engine.step()
            if reading := any(update.prefilled for update in updates):
                cases.synchronize()  # a chunk that draws no token does not wait by itself
            seconds[not reading] += perf_counter() - started
            decoded += 0 if reading else len(updates)
            tokens += [drawn for u in updates if u.request_id == ids[-1] for drawn in u.tokens]
    _check(peer, prompts[-1], tokens)
    return len(prompts) * len(prompts[0]) / seconds[0], decoded / seconds[1]


@torch.inference_mode()
def _check(peer: torch.nn.Module, prompt: list[int], tokens: list[Any]) -> None:
    ids = torch.tensor([prompt + [drawn.token for drawn in tokens]], device=DEVICE)
    logits = peer(ids[:, :-1], logits_to_keep=len(tokens), use_cache=False).logits[0].float()
    expected = logits.log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
    actual = torch.tensor([drawn.logprob for drawn in tokens])
    if not (error := float((actual - expected).abs().mean() / logits.std())) <= _ALLOWED_ERROR:
        raise AssertionError(f"the log-probabilities are off by {error:.2g} of their spread")


@torch.inference_mode()
def _peer(
    peer: torch.nn.Module, prompts: list[list[int]], options: dict[str, Any]
) -> tuple[float, float]:
    ids = torch.tensor(prompts, device=DEVICE)
    sampling = options | {"do_sample": True} if options["temperature"] else {"do_sample": False}

    def seconds(count: int) -> float:
        cases.synchronize()
        started = perf_counter()
        limits = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        limits["prefill_chunk_size"] = _PEER_CHUNK if ids.shape[1] > _PEER_CHUNK else None
        peer.generate(ids, attention_mask=torch.ones_like(ids), **limits, **sampling)
        cases.synchronize()
        return perf_counter() - started

    _, first, whole = seconds(NEW_TOKENS), seconds(1), seconds(NEW_TOKENS)
    return ids.numel() / first, len(ids) * (NEW_TOKENS - 1) / (whole - first)
