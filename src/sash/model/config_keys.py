"""The keys of `config.json` that Sash reads: what each may hold, and what absent or null means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sash.checkpoint.interface import MAX_LAYERS
from sash.errors import SashError, number_between, positive_number, shown, whole_number
from sash.model.spec import MAX_SIZE

# Takes the key's name and its stored value. Returns the value, or raises SashError.
Check = Callable[[str, Any], object]


def _typed(description: str, *types: type, then: Check = lambda _, value: value) -> Check:
    def check(key: str, value: object) -> object:
        # Python's bool is an int, but JSON's true is no number.
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise SashError(f"{key} must be {description}, not {shown(value)}")
        return then(key, value)

    return check


def _channels(key: str, values: list[object]) -> object:
    if len(values) != 3:
        raise SashError(f"{key} must have three numbers, not {shown(values)}")
    return [number_between(key, value, 0, 255) for value in values]


_OBJECT = _typed("an object", Mapping)
_KEYS_BY_CHECK: dict[Check, str] = {
    partial(whole_number, least=1, most=MAX_LAYERS): "num_hidden_layers num_layers",
    partial(whole_number, least=1, most=MAX_SIZE): """hidden_size intermediate_size
        max_position_embeddings moe_intermediate_size num_attention_heads num_experts
        num_experts_per_tok num_global_key_value_heads num_heads num_key_value_heads
        num_local_experts prefix_dense_intermediate_size shared_expert_intermediate_size
        sliding_window top_k_experts vocab_size vocab_size_per_layer_input window_size
        embedding_dim local_attention type_vocab_size image_size patch_size max_soft_tokens
        mm_embed_dim mm_posemb_size mm_tokens_per_image pooling_kernel_size
        position_embedding_size""",
    partial(whole_number, least=0, most=MAX_SIZE): """first_k_dense_replace
        hidden_size_per_layer_input num_labels num_shared_experts pad_token_id""",
    partial(whole_number, least=1): """global_head_dim prefix_dense_sliding_window_pattern
        sliding_window_pattern global_attn_every_n_layers""",
    partial(whole_number, least=0): "head_dim",
    _typed("a whole number", int): "max_window_layers num_kv_shared_layers",
    _typed("a number", int, float, then=positive_number): """attn_logit_softcapping
        final_logit_softcapping logit_scale moe_routed_scaling_factor output_multiplier
        qk_scale_factor query_pre_attn_scalar rope_local_base_freq rope_theta swiglu_alpha
        swiglu_limit global_rope_theta local_rope_theta rescale_factor""",
    _typed("a number", int, float, then=partial(number_between, low=0, high=1e6)): """
        moe_router_logit_softcapping""",
    _typed("a number", int, float, then=partial(number_between, low=0, high=1)): """layer_norm_eps
        layer_norm_epsilon norm_epsilon partial_rotary_factor post_norm_eps rms_norm_eps
        norm_eps""",
    _typed("true or false", bool): """attention_bias attention_k_eq_v enable_moe_block mlp_bias
        norm_topk_prob tie_word_embeddings use_bias use_double_wide_mlp use_sliding_window
        norm_bias do_normalize do_rescale standardize use_clipped_linears""",
    _typed("a string", str): """activation_function expert_selection_fn hidden_act
        hidden_activation shared_expert_combination_strategy classifier_activation
        classifier_pooling position_embedding_type""",
    _typed("a list", list, tuple): """attention_layers attention_types layer_rope_theta
        layer_types mlp_layer_types num_attention_heads_per_layer architectures""",
    _typed("a whole number or a list", int, list): "attention_window",
    _OBJECT: "id2label per_layer_config rope_parameters text_config vision_config",
    partial(whole_number, least=0, most=5): "resample",
    _typed("a list", list, then=_channels): "image_mean image_std",
    lambda key, value: _OBJECT(key, value or {}): "rope_scaling",
}
_CHECKS = {key: check for check, keys in _KEYS_BY_CHECK.items() for key in keys.split()}


@dataclass(frozen=True)
class OrNull:
    """The default of an absent key whose null is a value of its own, such as no window."""

    default: object


@dataclass(frozen=True)
class Config:
    """A config's keys as attributes, over a family's defaults.

    A key is checked when it is read, because published configs keep odd values in keys that they
    do not use. Null is None where the default is None or an `OrNull`, is the default where that is
    a list or an object, and is refused elsewhere.
    """

    stored: Mapping[str, Any]
    defaults: Mapping[str, object]
    aliases: Mapping[str, str]  # for a key, another name, which wins if both are stored

    def __getattr__(self, key: str) -> Any:
        if key not in _CHECKS:
            raise AttributeError(f"the config key {key} has no check")
        name = self.aliases[key] if self.aliases.get(key) in self.stored else key
        value, default = self.unchecked(name), self.defaults[key]
        if value is None and isinstance(default, list | dict):
            return default
        if value is None and isinstance(default, OrNull | None):
            return None
        return _CHECKS[key](name, value)

    def __or__(self, changes: Mapping[str, Any]) -> "Config":
        return replace(self, stored={**self.stored, **changes})

    def unchecked(self, key: str) -> object:
        default = self.defaults.get(key)
        return self.stored.get(key, default.default if isinstance(default, OrNull) else default)
