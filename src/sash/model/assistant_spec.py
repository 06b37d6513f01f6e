"""The config of a Gemma 4 assistant, checked against the model that it is to draft for."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from sash.checkpoint.interface import Checkpoint
from sash.errors import SashError
from sash.model.config import read_spec
from sash.model.families.gemma4 import ASSISTANTS
from sash.model.gguf_spec import as_in_gguf
from sash.model.spec import LayerSpec, ModelSpec

_NO_KEYS = -1  # as a layer's kv_source
# Its clusters of tokens, in whose place it has the request's hot ones, and the divisors of RoPE's
# frequencies, which it takes from the target.
_UNUSED = r"^(masked_emb|rope_freqs\.)"


class AssistantSpec(NamedTuple):
    decoder: ModelSpec
    target_layers: tuple[int, ...]  # whose keys each of its layers reads
    prefix: str  # of the names of its two projections


def read_assistant_spec(checkpoint: Checkpoint, target: ModelSpec) -> AssistantSpec:
    config, header = checkpoint.config, checkpoint.header
    text_type, backbone = ASSISTANTS[config["model_type"]]
    if not isinstance(text := config.get("text_config"), Mapping):
        raise SashError("an assistant's config needs a text_config")
    spec = read_spec({**text, "model_type": text_type, "num_kv_shared_layers": 0})
    spec = as_in_gguf(spec, header) if header else spec
    for what, ours, theirs in (
        ("hidden size", config.get("backbone_hidden_size", backbone), target.hidden_size),
        ("vocabulary", spec.vocabulary, target.vocabulary),
    ):
        if ours != theirs:
            raise SashError(
                f"it assists another model: one with a {what} of {ours}, and this one's is {theirs}"
            )
    decoder = replace(
        spec,
        layers=tuple(replace(layer, kv_source=_NO_KEYS) for layer in spec.layers),
        tied=config.get("tie_word_embeddings", True) is not False,
        names=replace(spec.names, ignored=f"{_UNUSED}|{spec.names.ignored}"),
    )
    sources = tuple(_source(index, layer, target) for index, layer in enumerate(spec.layers))
    return AssistantSpec(decoder, sources, "nextn." if header else "")


def _source(index: int, layer: LayerSpec, target: ModelSpec) -> int:
    """The target's last layer that has keys of the same kind, which its RoPE and head size tell."""
    for source, other in reversed(list(enumerate(target.layers))):
        ours, theirs = ((x.head_size, x.key_heads, len(x.frequencies)) for x in (layer, other))
        # A GGUF file has frequencies for unrotated features too, which it divides by 1e30.
        pairs = zip(layer.frequencies, other.frequencies, strict=False)
        same_rope = all(min(pair) < 1e-20 or math.isclose(*pair, rel_tol=1e-4) for pair in pairs)
        if other.kv_source == source and ours == theirs and same_rope:
            return source
    raise SashError(
        f"it assists another model: its layer {index} reads {layer.key_heads} key heads of "
        f"{layer.head_size}, and no layer of this one has those with the same RoPE"
    )
