"""The config of a Gemma 4 assistant, checked against the model that it is to draft for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sash.errors import SashError, whole_number
from sash.model.config import read_spec
from sash.model.families.gemma4 import ASSISTANTS
from sash.model.spec import ModelSpec

_NO_KEYS = -1  # as a layer's kv_source


class AssistantSpec(NamedTuple):
    decoder: ModelSpec
    target_layers: tuple[int, ...]  # whose keys each of its layers reads
    # If its vocabulary is in clusters, how many there are and how many a token is sought in.
    clusters: int = 0
    top_clusters: int = 0


def read_assistant_spec(config: Mapping[str, Any], target: ModelSpec) -> AssistantSpec:
    text_type, backbone = ASSISTANTS[config["model_type"]]
    if not isinstance(text := config.get("text_config"), Mapping):
        raise SashError("an assistant's config needs a text_config")
    spec = read_spec({**text, "model_type": text_type, "num_kv_shared_layers": 0})
    for what, ours, theirs in (
        ("hidden size", config.get("backbone_hidden_size", backbone), target.hidden_size),
        ("vocabulary", spec.vocabulary, target.vocabulary),
    ):
        if ours != theirs:
            raise SashError(
                f"it assists another model: one with a {what} of {ours}, and this one's is {theirs}"
            )
    # A layer reads the target's last keys of its own kind, which its RoPE and head size tell.
    writers = {
        (layer.head_size, layer.key_heads, layer.frequencies): index
        for index, layer in enumerate(target.layers)
        if layer.kv_source == index
    }
    kinds = [(layer.head_size, layer.key_heads, layer.frequencies) for layer in spec.layers]
    if unmatched := [index for index, kind in enumerate(kinds) if kind not in writers]:
        size, heads, _ = kinds[unmatched[0]]
        raise SashError(
            f"it assists another model: its layer {unmatched[0]} reads {heads} key heads of "
            f"{size}, and no layer of this one has those with the same RoPE"
        )
    decoder = replace(
        spec,
        layers=tuple(replace(layer, kv_source=_NO_KEYS) for layer in spec.layers),
        tied=config.get("tie_word_embeddings", True) is not False,
    )
    assistant = AssistantSpec(decoder, tuple(writers[kind] for kind in kinds))
    if not config.get("use_ordered_embeddings"):
        return assistant
    clusters = whole_number("num_centroids", config.get("num_centroids", 2048), 1, spec.vocabulary)
    if spec.vocabulary % clusters:
        raise SashError(f"num_centroids={clusters} does not divide the vocabulary")
    key = "centroid_intermediate_top_k"
    top = whole_number(key, config.get(key, 32), 1, clusters)
    return assistant._replace(clusters=clusters, top_clusters=top)
