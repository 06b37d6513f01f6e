"""A vision tower's architecture, from its config and its processor's."""

import math
from dataclasses import dataclass
from typing import Literal

from sash.checkpoint.tower import StoredTower, TowerFinder
from sash.errors import SashError, prefixed_errors
from sash.model.config_keys import Config, OrNull
from sash.model.families import common
from sash.model.spec import LayerSpec, ModelSpec, NormSpec, Role, WeightNames
from sash.model.vision.image import ImageFormat
from sash.window import UNBOUNDED, Window

EVERY_PATCH = Window(UNBOUNDED, ahead=UNBOUNDED)
_BILINEAR, _BICUBIC = 2, 3
_LAYER_NORM_EPSILON = 1e-5  # torch's default

_ROLES: dict[Role, str] = {
    "before_attention": "ln1",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "output": "attn_out",
    "before_mlp": "ln2",
    "up": "ffn_up",
    "down": "ffn_down",
}
_GEMMA4_ROLES: dict[Role, str] = {
    **_ROLES,
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "after_attention": "attn_post_norm",
    "gate": "ffn_gate",
    "after_mlp": "ffn_post_norm",
}

_TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "head_dim": None,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "rms_norm_eps": 1e-6,
}
_SIGLIP = _TOWER | {
    "num_hidden_layers": 12,
    "image_size": 224,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_GEMMA4 = _TOWER | {
    "num_hidden_layers": 16,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rope_parameters": {},
    "position_embedding_size": 10240,
    "use_clipped_linears": False,
    "standardize": False,
}
_DIRECT = _TOWER | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
_WRAPPER = {"text_config": {}, "vision_config": {}, "mm_tokens_per_image": 256}


@dataclass(frozen=True)
class TowerSpec:
    """`direct` has no layers: Gemma 4 12B projects its patches straight to the decoder."""

    kind: Literal["siglip", "gemma4", "direct"]
    body: ModelSpec  # whose `positions` are those of each axis, or for SigLIP of the whole grid
    patch_size: int
    pooling: int  # the patches on each side of a token
    epsilon: float  # of the norm before the last projection
    standardizes: bool
    image: ImageFormat
    # A colour's byte is multiplied by the first, and the second is added. One for each channel.
    pixel_scale: tuple[float, ...]
    pixel_shift: tuple[float, ...]


def read_tower(stored: StoredTower) -> TowerSpec:
    with prefixed_errors("in the vision tower's config, "):
        return _read(Config(stored.config, _WRAPPER, {}), stored)


def image_format(find_tower: TowerFinder) -> ImageFormat | None:
    return read_tower(stored).image if (stored := find_tower()) else None


def _read(wrapper: Config, stored: StoredTower) -> TowerSpec:
    kind, defaults = _KINDS[stored.config["model_type"]]
    config, is_siglip = Config(wrapper.vision_config, defaults, {}), kind == "siglip"
    processor = Config(stored.processor, _processor_defaults(is_siglip), {})
    patch, pooling, tokens = (
        config.patch_size,
        config.pooling_kernel_size,
        processor.max_soft_tokens,
    )
    if is_siglip:
        tokens, side = wrapper.mm_tokens_per_image, config.image_size // patch
        body, pooling = _siglip(config, side**2), side // math.isqrt(tokens)
        if (patch * pooling) ** 2 * tokens != config.image_size**2:
            raise SashError(f"the image's patches cannot be pooled into {tokens} tokens")
    elif kind == "gemma4":
        body = _gemma4(config)
    else:
        body, patch, pooling = _direct(config), patch * pooling, 1
    if body.positions < tokens * pooling:
        raise SashError(f"{body.positions} positions are too few for images of {tokens} tokens")
    marks = (
        ("\n\n<start_of_image>", "<end_of_image>\n\n") if is_siglip else ("<|image>", "<image|>")
    )
    # Gemma 4 looks up the per-layer embeddings of an image's rows as padding.
    padding = Config(wrapper.text_config, {"pad_token_id": OrNull(0)}, {}).pad_token_id or 0
    return TowerSpec(
        kind,
        body,
        patch,
        pooling,
        config.layer_norm_eps if is_siglip else config.rms_norm_eps,
        kind == "gemma4" and config.standardize,
        ImageFormat(patch * pooling, tokens, not is_siglip, processor.resample, *marks, padding),
        *_pixel_rule(processor, centers=kind == "gemma4"),
    )


def _processor_defaults(is_siglip: bool) -> dict[str, object]:
    return {
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": is_siglip,
        "image_mean": [0.5 if is_siglip else 0.0] * 3,
        "image_std": [0.5 if is_siglip else 1.0] * 3,
        "resample": _BILINEAR if is_siglip else _BICUBIC,
        "max_soft_tokens": 280,
    }


def _pixel_rule(processor: Config, centers: bool) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """With `centers`, the model itself then maps 0 to 1 onto -1 to 1."""
    factor, gain = processor.rescale_factor if processor.do_rescale else 1, 2 if centers else 1
    means, deviations = [0] * 3, [1] * 3
    if processor.do_normalize:
        means, deviations = processor.image_mean, processor.image_std
    if not all(deviations):
        raise SashError("image_std must not be zero")
    pairs = zip(means, deviations, strict=True)
    shifts = tuple(-gain * mean / deviation - centers for mean, deviation in pairs)
    return tuple(gain * factor / deviation for deviation in deviations), shifts


def _siglip(config: Config, patches: int) -> ModelSpec:
    size = common.checked_head_size(config.hidden_size // config.num_attention_heads)
    layers = _layers(config, config.num_attention_heads, size, size**-0.5)
    norm = NormSpec(config.layer_norm_eps, centered=True, biased=True)
    names = WeightNames(("v.",), "patch_embd", "post_ln", "blk.{}.", _ROLES, frozenset(_ROLES))
    activation = common.activation(config, "hidden_act")
    return ModelSpec(0, config.hidden_size, patches, layers, norm, activation, False, names)


def _gemma4(config: Config) -> ModelSpec:
    size, heads = common.head_size(config), config.num_key_value_heads
    if size % 4 or config.num_attention_heads % heads:
        raise SashError("head_dim must be a multiple of 4, and the heads one of the key heads")
    base, pairs = Config(config.rope_parameters, {"rope_theta": 100.0}, {}).rope_theta, size // 4
    frequencies = tuple(base ** (-i / pairs) for i in range(pairs))
    # Each half of a head turns with one axis, and pairs its own two halves.
    order = tuple(part * pairs + i for part in (0, 2, 1, 3) for i in range(pairs))
    layers = _layers(config, heads, size, 1.0, 2 * frequencies, order)
    norm = NormSpec(config.rms_norm_eps, gainless=frozenset({"value_norm"}))
    clamped, positions = config.use_clipped_linears, config.position_embedding_size
    names = WeightNames(("v.",), "patch_embd", "", "blk.{}.", _GEMMA4_ROLES, clamped=clamped)
    activation = common.activation(config, "hidden_activation")
    return ModelSpec(0, config.hidden_size, positions, layers, norm, activation, False, names)


def _direct(config: Config) -> ModelSpec:
    norm = NormSpec(_LAYER_NORM_EPSILON, centered=True, biased=True)
    names = WeightNames(("v.",), "patch_embd", "patch_norm.3", "", {})
    return ModelSpec(0, config.mm_embed_dim, config.mm_posemb_size, (), norm, "gelu", False, names)


def _layers(
    config: Config,
    key_heads: int,
    size: int,
    scale: float,
    frequencies: tuple[float, ...] = (),
    order: tuple[int, ...] = (),
) -> tuple[LayerSpec, ...]:
    shape = EVERY_PATCH, config.num_attention_heads, key_heads, size
    return tuple(
        LayerSpec(*shape, frequencies, scale, None, config.intermediate_size, index, order)
        for index in range(config.num_hidden_layers)
    )


_KINDS: dict[str, tuple[Literal["siglip", "gemma4", "direct"], dict[str, object]]] = {
    "gemma3": ("siglip", dict(_SIGLIP)),
    "gemma4": ("gemma4", dict(_GEMMA4)),
    "gemma4_unified": ("direct", dict(_DIRECT)),
}
