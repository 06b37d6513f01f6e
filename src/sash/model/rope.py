"""Rotary frequencies from a config's RoPE parameters, in double precision."""

import math
from collections.abc import Mapping
from typing import Any

from sash.errors import SashError, positive_number

_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def rotary_frequencies(parameters: Mapping[str, Any], head_size: int) -> tuple[float, ...]:
    # transformers leaves Gemma 3's rope_type at "default" when the file spells it "type".
    spellings = {parameters.get("rope_type"), parameters.get("type")} - {None, "default"}
    kind = " and ".join(sorted(map(str, spellings))) or "default"
    if kind not in _KEYS:
        raise SashError(f"the rope_type {kind!r} is not supported; Sash has {', '.join(_KEYS)}")
    rest = {key for key, value in parameters.items() if value is not None}
    rest -= {"rope_type", "type", "rope_theta", *_KEYS[kind]}
    if parameters.get("partial_rotary_factor") == 1:
        rest.remove("partial_rotary_factor")
    if rest:
        raise SashError(f"the config key {min(rest)} is not supported with rope_type {kind!r}")
    if head_size % 2:
        raise SashError(f"rotary positions need an even head_dim, not {head_size}")

    given = {key: positive_number(key, parameters.get(key)) for key in {"rope_theta", *_KEYS[kind]}}
    plain = [given["rope_theta"] ** (-i / head_size) for i in range(0, head_size, 2)]
    if kind == "llama3":
        return tuple(_llama3(frequency, given) for frequency in plain)
    return tuple(frequency / given.get("factor", 1) for frequency in plain)


def _llama3(frequency: float, given: Mapping[str, float]) -> float:
    """Slows the waves that turn rarely within the trained length, and blends in between."""
    turns = given["original_max_position_embeddings"] * frequency / math.tau
    low, high = given["low_freq_factor"], given["high_freq_factor"]
    kept = 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / given["factor"])
