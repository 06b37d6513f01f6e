"""GPT-Neo: learned positions, LayerNorm and unscaled scores."""

from typing import Any

from sash.errors import SashError, whole_number
from sash.model.families import common
from sash.model.families.common import Config
from sash.model.spec import MAX_LAYERS, LayerSpec, ModelSpec, NormSpec, WeightNames
from sash.window import Window


def respell(stored: dict[str, Any]) -> None:
    for _, repeats in stored.get("attention_types") or ():
        whole_number("a count in attention_types", repeats, 0, MAX_LAYERS)


def gpt_neo(config: Config) -> ModelSpec:
    local = Window(whole_number("window_size", config.window_size, 1))
    windows = {"global": Window.of(None), "local": local}
    if not set(config.attention_layers) <= set(windows):
        raise SashError(f"attention_layers must be global or local, not {config.attention_layers}")
    layers = tuple(
        LayerSpec(
            window=windows[kind],
            heads=config.num_heads,
            key_heads=config.num_heads,
            head_size=common.checked_head_size(config.hidden_size // config.num_heads),
            frequencies=(),
            scale=1.0,
            softcap=None,
            mlp_size=config.intermediate_size or 4 * config.hidden_size,
            kv_source=index,
        )
        for index, kind in enumerate(config.attention_layers)
    )
    return ModelSpec(
        vocabulary=config.vocab_size,
        hidden_size=config.hidden_size,
        positions=config.max_position_embeddings,
        layers=layers,
        norm=NormSpec(config.layer_norm_epsilon, centered=True, biased=True),
        activation=common.activation(config, "activation_function"),
        tied=config.tie_word_embeddings,
        names=WeightNames(
            bodies=("transformer.", ""),
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layer="h.{}.",
            roles={
                "before_attention": "ln_1",
                "query": "attn.attention.q_proj",
                "key": "attn.attention.k_proj",
                "value": "attn.attention.v_proj",
                "output": "attn.attention.out_proj",
                "before_mlp": "ln_2",
                "up": "mlp.c_fc",
                "down": "mlp.c_proj",
            },
            biased=frozenset({"output", "up", "down"}),
            ignored=r"\.attn\.attention\.(masked_)?bias$",  # old mask buffers
        ),
    )
