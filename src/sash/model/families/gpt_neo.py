"""GPT-Neo: learned positions, LayerNorm and unscaled scores."""

from sash.checkpoint.interface import MAX_LAYERS
from sash.errors import SashError, shown, whole_number
from sash.model.config_keys import Config
from sash.model.families import common
from sash.model.families.family import Family
from sash.model.spec import LayerSpec, ModelSpec, NormSpec, WeightNames
from sash.window import Window

_DEFAULTS = {
    "vocab_size": 50257,
    "hidden_size": 2048,
    "intermediate_size": None,
    "num_layers": 24,
    "num_heads": 16,
    "max_position_embeddings": 2048,
    "activation_function": "gelu_new",
    "attention_layers": None,
    "attention_types": [[["global", "local"], 12]],
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "window_size": 256,
}


def gpt_neo(config: Config) -> ModelSpec:
    windows = {"global": Window.of(None), "local": Window(config.window_size)}
    layers = tuple(
        LayerSpec(
            window=windows[kind],
            heads=config.num_heads,
            key_heads=config.num_heads,
            head_size=common.checked_head_size(
                config.hidden_size // config.num_heads, "hidden_size / num_heads"
            ),
            frequencies=(),
            scale=1.0,
            softcap=None,
            mlp_size=config.intermediate_size or 4 * config.hidden_size,
            kv_source=index,
        )
        for index, kind in enumerate(_attention_layers(config))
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


def _attention_layers(config: Config) -> list[str]:
    key, kinds = "attention_layers", config.attention_layers
    if kinds is None:
        key, kinds = "attention_types", []
        for run in config.attention_types:
            match run:
                case [[*pattern], repeats]:
                    whole_number("a count in attention_types", repeats, 0, MAX_LAYERS)
                    if len(kinds) + len(pattern) * repeats > MAX_LAYERS:
                        raise SashError(f"attention_types has more than {MAX_LAYERS:,} layers")
                    kinds += pattern * repeats
                case _:
                    raise SashError(f"attention_types must hold [types, count], not {shown(run)}")
    if len(kinds) != config.num_layers or any(kind not in ("global", "local") for kind in kinds):
        raise SashError(
            f"{key} must give global or local for each of {config.num_layers} layers "
            f"(num_layers), not {shown(kinds)}"
        )
    return list(kinds)


GPT_NEO = Family(
    gpt_neo,
    _DEFAULTS,
    aliases={"num_heads": "num_attention_heads", "num_layers": "num_hidden_layers"},
)
