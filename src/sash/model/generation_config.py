"""A checkpoint's defaults for generation, and the tokens that end or may not be in its replies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sash.checkpoint.interface import Checkpoint
from sash.errors import SashError, shown

# Keys that would change the output, and the value under which they do not.
_NEUTRAL = {
    "bad_words_ids": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "top_h": None,
    "typical_p": 1,
}


@dataclass(frozen=True)
class GenerationConfig:
    options: Mapping[str, Any] = field(default_factory=dict)  # by their names in SamplingParams
    end_tokens: frozenset[int] = frozenset()
    suppressed: frozenset[int] = frozenset()
    suppressed_first: frozenset[int] = frozenset()  # only as a reply's first token


def read_generation_config(checkpoint: Checkpoint, vocabulary: int) -> GenerationConfig:
    config, stored = checkpoint.config, checkpoint.generation_config()
    for key, neutral in _NEUTRAL.items():
        if stored.get(key) not in (None, neutral):
            raise SashError(f"the generation config's {key}={shown(stored[key])} is not supported")
    options = {**stored, "stop": stored.get("stop_strings")}
    if options.get("top_k") == -1:  # vLLM's spelling of no limit
        options["top_k"] = 0

    def tokens(key: str, *places: Mapping[str, Any]) -> frozenset[int]:
        ids = [token for place in places for token in _token_ids(key, place.get(key))]
        return frozenset(token for token in ids if 0 <= token < vocabulary)  # no other is drawn

    defaults = GenerationConfig(
        options={key: value for key, value in options.items() if value is not None},
        end_tokens=tokens("eos_token_id", stored, config, config.get("text_config") or {}),
        suppressed=tokens("suppress_tokens", stored),
        suppressed_first=tokens("begin_suppress_tokens", stored),
    )
    if len(defaults.suppressed | defaults.suppressed_first) == vocabulary:
        raise SashError("the generation config's suppress_tokens leaves no token to draw")
    return defaults


def _token_ids(key: str, value: Any) -> list[int]:
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if any(type(token) is not int for token in ids):
        raise SashError(f"{key} must be a token id or a list of them, not {shown(value)}")
    return ids
