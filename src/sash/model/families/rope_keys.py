"""The spellings of RoPE in configs, brought to one block of parameters for each layer type."""

from collections.abc import Callable, Mapping
from typing import Any

from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.errors import SashError, shown
from sash.model.config_keys import Config
from sash.model.rope import TRAINED_LENGTH, needs_trained_length, scaled_positions


def stated(config: Config) -> Mapping[str, Any]:
    """One block for all layers, or one under each layer type. `rope_scaling` is the older name."""
    return config.rope_scaling or config.rope_parameters or {}


def block(rope: Mapping[str, Any], layer_type: str, absent: object = None) -> Mapping[str, Any]:
    found = rope.get(layer_type, absent)
    if not isinstance(found, Mapping):
        raise SashError(
            f"rope_parameters or rope_scaling must have an object for {layer_type}, "
            f"not {shown(found)}"
        )
    return found


def parameters(config: Config, layer_type: str) -> Mapping[str, Any]:
    """A layer type's block, completed with the keys that older configs have at the top level."""
    rope = stated(config)
    own = block(rope, layer_type, absent=rope)
    if layer_type in rope and "layer_types" not in config.defaults:
        return own  # transformers completes these only in families that have layer types
    missing = (key for key in ("rope_theta", "partial_rotary_factor") if key not in own)
    return {key: getattr(config, key) for key in missing} | _with_trained_length(config, own)


def positions(config: Config) -> int:
    """The longest context of any stated block, even that of a layer type which no layer has."""
    rope = stated(config)
    blocks = [block(rope, kind) for kind in (LOCAL, GLOBAL) if rope.get(kind) is not None]
    scaled = max(scaled_positions(_with_trained_length(config, own)) for own in blocks or [rope])
    return max(scaled, int(config.max_position_embeddings))


def scaled_in_global_layers(config: Config, local_theta: Callable[[], float]) -> Config:
    """For families whose `rope_scaling` and `rope_theta` concern only the global layers.

    `local_theta` is called only if the local layers' block has none.
    """
    rope = {kind: own for kind, own in (config.rope_parameters or {}).items() if own is not None}
    local = block(rope, LOCAL, absent={})
    blocks = {
        LOCAL: local if "rope_theta" in local else {**local, "rope_theta": local_theta()},
        GLOBAL: {**block(rope, GLOBAL, absent={}), **(config.rope_scaling or {})},
    }
    return config | {"rope_parameters": blocks, "rope_scaling": None, "partial_rotary_factor": None}


def _with_trained_length(config: Config, own: Mapping[str, Any]) -> dict[str, Any]:
    if not needs_trained_length(own):
        return dict(own)
    if own is stated(config) and (length := config.unchecked(TRAINED_LENGTH)):
        return {**own, TRAINED_LENGTH: length}  # the top level's wins over a single block's
    return {TRAINED_LENGTH: config.max_position_embeddings, **own}
