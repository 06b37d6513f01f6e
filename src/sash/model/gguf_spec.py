"""Fits a family's spec to the names and the layout that llama.cpp's converter gives its tensors."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from sash.checkpoint.gguf.architectures import ARCHITECTURES
from sash.checkpoint.gguf.header import Header
from sash.checkpoint.gguf.keys import Architecture
from sash.kernels.formats import StoredTensor, is_quantized
from sash.model.rope import neighbours_order
from sash.model.spec import ModelSpec, Role, StoredSize, WeightNames

_NAMES: dict[Role, str] = {
    "before_attention": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_gate": "attn_gate",
    "output": "attn_output",
    "after_attention": "post_attention_norm",
    "before_mlp": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "after_mlp": "post_ffw_norm",
    "sinks": "attn_sinks.weight",
    "router": "ffn_gate_inp",
    "router_gain": "ffn_gate_inp.scale",
    "selection_bias": "exp_probs_b.bias",
    "expert_gains": "ffn_down_exps.scale",
    "before_experts": "ffn_norm",
    "expert_gate": "ffn_gate_exps.weight",
    "expert_up": "ffn_up_exps.weight",
    "expert_down": "ffn_down_exps.weight",
    "after_experts": "post_ffw_norm_2",
    "after_both": "post_ffw_norm",
    "shared_gate": "ffn_gate_shexp",
    "shared_up": "ffn_up_shexp",
    "shared_down": "ffn_down_shexp",
    "input_up": "inp_gate",
    "input_down": "proj",
    "after_input": "post_norm",
    "output_gain": "layer_output_scale.weight",
    "attention_sum_norm": "attn_output_norm",
    "mlp_sum_norm": "layer_output_norm",
}
_FUSED: dict[str, tuple[Role, ...]] = {
    "attn_qkv": ("query", "key", "value"),
    "ffn_gate_up_exps.weight": ("expert_gate", "expert_up"),
}
_DIVISORS = "rope_freqs.weight"
# By general.file_type: llama-quantize's names for its mixtures of formats.
_FILE_TYPES = {2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 18: "Q6_K", 21: "Q2_K_S"}
_FILE_TYPES |= dict(enumerate("Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M".split(), 10))
_FILE_TYPES |= {25: "IQ4_NL", 30: "IQ4_XS", 38: "MXFP4"}


def as_in_gguf(spec: ModelSpec, header: Header) -> ModelSpec:
    name = header.metadata.require("general.architecture", str)
    architecture, layers = ARCHITECTURES[name], spec.layers
    if architecture.pairs_neighbours:
        layers = tuple(replace(x, feature_order=neighbours_order(x.head_size)) for x in layers)
    if name == "gemma4" and not spec.layer_inputs:  # no key says it. In E2B and E4B it is causal
        layers = tuple(replace(x, sees_blocks=not x.window.is_global) for x in layers)
    inputs = spec.layer_inputs and replace(
        spec.layer_inputs,
        table=spec.layer_inputs.table and "per_layer_token_embd",
        projection="per_layer_model_proj",
        norm="per_layer_proj_norm",
    )
    sizes, blocks = (
        _sizes(spec, header.tensors),
        header.metadata.require(f"{name}.block_count", int),
    )
    return replace(
        spec,
        layers=layers,
        names=_names(spec, header.tensors, architecture, blocks),
        norm=replace(spec.norm, gain_offset=0.0),  # the converter has added it
        experts=spec.experts and replace(spec.experts, layout="stacked"),
        layer_inputs=inputs,
        stored=sizes,
        lossy=_lossy(header, sizes),
    )


def _names(
    spec: ModelSpec, tensors: Mapping[str, StoredTensor], architecture: Architecture, blocks: int
) -> WeightNames:
    in_layers = {name.split(".", 2)[-1] for name in tensors if name.startswith("blk.")}

    def is_stored(name: str, part: str = "weight") -> bool:
        return f"{name.removesuffix('.weight')}.{part}" in in_layers

    original, unusual = spec.names.roles, architecture.names or {}
    gainless = (role for role in _NAMES if role in spec.norm.gainless and is_stored(_NAMES[role]))
    roles = {role: unusual.get(role, _NAMES[role]) for role in (*original, *gainless)}
    for name, fused in _FUSED.items():
        roles |= dict.fromkeys(fused if is_stored(name) else (), name)
    if "gate" in original and original["gate"] == original["up"]:
        roles["gate"] = roles["up"]
    if "after_both" in roles:
        roles["after_mlp"] = "post_ffw_norm_1"

    # Unused keys and values of layers that share them, layers that draft, and other modalities.
    sharing = "|".join(str(i) for i, layer in enumerate(spec.layers) if layer.kv_source != i)
    drafting = "|".join(map(str, range(len(spec.layers), blocks)))
    ignored = rf"^blk\.(({sharing})\.attn_[kv][._]|({drafting})\.)|^(a|mm|v)\."
    if spec.encoder:  # a head that is wanted is read apart from the layers
        ignored += r"|^(cls|dense_\d)\." + ("" if spec.names.projection else r"|^output\.")
    divided = tuple(
        index
        for index, layer in enumerate(spec.layers)
        if layer.frequencies and (layer.window.is_global or architecture.scales_local_rope)
    )
    return WeightNames(
        bodies=("",),
        embedding="token_embd",
        final_norm=spec.names.final_norm and "output_norm",
        positions=spec.names.positions and "position_embd",
        token_types=spec.names.token_types and "token_types",
        embedding_norm=spec.names.embedding_norm and "token_embd_norm",
        projection=spec.names.projection and "output",
        layer="blk.{}.",
        roles=roles,
        biased=frozenset(role for role, name in roles.items() if is_stored(name, "bias")),
        heads=("output",),
        frequency_divisors=(_DIVISORS, divided) if _DIVISORS in tensors else None,
        ignored=ignored,
    )


def _sizes(spec: ModelSpec, tensors: Mapping[str, StoredTensor]) -> tuple[StoredSize, ...]:
    held, read, unloaded = Counter[str](), Counter[str](), Counter[str]()
    for name, (format, shape, _) in tensors.items():
        if len(shape) > 1 and name.endswith(".weight"):
            held[format] += (elements := math.prod(shape))
            if spec.experts and "_exps." in name:
                elements = elements // shape[0] * spec.experts.routing.top
            if name == "per_layer_token_embd.weight":
                unloaded[format] += elements
            elif spec.tied or name != "token_embd.weight":
                read[format] += elements
    return tuple(StoredSize(f, count, read[f], unloaded[f]) for f, count in held.most_common())


def _lossy(header: Header, sizes: tuple[StoredSize, ...]) -> tuple[str, ...]:
    if not (formats := [size.format for size in sizes if is_quantized(size.format)]):
        return ()
    file_type = header.metadata.get("general.file_type", int, -1)
    return (f"{_FILE_TYPES.get(file_type, formats[0])} weights",)
