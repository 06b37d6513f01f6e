"""StarCoder 2: LayerNorm, biases and an MLP without a gate."""

from sash.model.config_keys import Config
from sash.model.families import common, layer_types
from sash.model.families.family import Family
from sash.model.spec import ModelSpec, NormSpec, Role

_DEFAULTS = common.DEFAULTS | {
    "vocab_size": 49152,
    "hidden_size": 3072,
    "intermediate_size": 12288,
    "num_hidden_layers": 30,
    "num_attention_heads": 24,
    "max_position_embeddings": 4096,
    "num_key_value_heads": 2,
    "hidden_act": "gelu_pytorch_tanh",
    "norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "use_bias": True,
}


def starcoder2(config: Config) -> ModelSpec:
    matrices: dict[Role, str] = {**common.ATTENTION, "up": "mlp.c_fc", "down": "mlp.c_proj"}
    return common.decoder(
        config,
        common.rotary_layers(config, layer_types.all_local(config)),
        {**matrices, **common.NORMS_BEFORE},
        matrices if config.use_bias else (),
        NormSpec(config.norm_epsilon, centered=True, biased=True),
    )


STARCODER2 = Family(starcoder2, _DEFAULTS)
