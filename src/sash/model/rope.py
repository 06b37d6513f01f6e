"""Rotary frequencies from a config's RoPE parameters, in double precision."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from sash.errors import SashError, number_between, positive_number
from sash.model.spec import MAX_SIZE

# Which features turn together.
Pairing = Literal["halves", "halves of a part", "neighbours"]

_TYPE_KEYS = ("rope_type", "type")
_LENGTH = "original_max_position_embeddings"
_YARN_GAINS = ("attention_factor", "mscale", "mscale_all_dim")
# By type: the numbers that must be given, and the other keys that it knows.
_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", _LENGTH}, set()),
    "proportional": (set(), {"factor", "partial_rotary_factor"}),
    "yarn": ({"factor", _LENGTH}, {*_YARN_GAINS, "beta_fast", "beta_slow", "truncate"}),
}
# Published YaRN blocks carry these from other programs. transformers reads none of them.
_UNREAD_BY_YARN = {"attn_factor", "finetuned"}


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]  # one for each pair; 0 for those that do not turn
    gain: float  # on both queries and keys
    feature_order: tuple[int, ...]


def read_rotary(
    parameters: Mapping[str, Any], head_size: int, pairing: Pairing = "halves"
) -> Rotary:
    # transformers leaves Gemma 3's rope_type at "default" when the file spells it "type".
    spellings = set(map(parameters.get, _TYPE_KEYS)) - {None, "default"}
    kind = " and ".join(sorted(map(str, spellings))) or "default"
    if "longrope" in kind:
        raise SashError(
            "longrope is not supported: it changes its frequencies once a sequence grows long, "
            "so results would depend on how the sequence was cut into chunks"
        )
    if kind not in _KEYS:
        raise SashError(f"the rope_type {kind!r} is not supported; Sash has {', '.join(_KEYS)}")
    needed, optional = _KEYS[kind]
    present = {key: value for key, value in parameters.items() if value is not None}
    share = number_between("partial_rotary_factor", present.pop("partial_rotary_factor", 1), 0, 1)
    rest = present.keys() - {*_TYPE_KEYS, "rope_theta", *needed, *optional}
    rest -= _UNREAD_BY_YARN if kind == "yarn" else set()
    if share != 1 and kind != "proportional" and pairing != "halves of a part":
        rest.add("partial_rotary_factor")
    if rest:
        raise SashError(f"the config key {min(rest)} is not supported with rope_type {kind!r}")
    half, turning = head_size // 2, int(head_size * share) // 2
    if head_size % 2 or (kind != "proportional" and int(head_size * share) % 2):
        raise SashError(f"rotary positions need an even width, and head_dim is {head_size}")

    present = {key: own for key, own in present.items() if own or not key.startswith("mscale")}
    numbers = {"rope_theta", *needed, *(optional & present.keys() - {"truncate"})}
    given = {key: positive_number(key, present.get(key)) for key in numbers}
    span = half if kind == "proportional" else turning
    frequencies, gain = [given["rope_theta"] ** (-i / span) for i in range(turning)], 1.0
    if kind == "llama3":
        frequencies = [_llama3(frequency, given) for frequency in frequencies]
    elif kind == "yarn":
        frequencies = _yarn(frequencies, given, present.get("truncate", True))
        gain = _yarn_gain(given)
    else:
        frequencies = [frequency / given.get("factor", 1) for frequency in frequencies]

    order: list[int] = []
    if pairing == "neighbours":
        order = [*range(0, head_size, 2), *range(1, head_size, 2)]
    elif span < half:
        still = range(2 * turning, head_size)
        order = [*range(turning), *still[::2], *range(turning, 2 * turning), *still[1::2]]
    return Rotary((*frequencies, *[0.0] * (half - turning)), gain, tuple(order))


def scaled_positions(parameters: Mapping[str, Any]) -> int:
    """How far YaRN reaches, in parameters that `read_rotary` took. Qwen's instructions for long
    texts add the block and leave `max_position_embeddings` as it is."""
    by_layer_type = [own for own in parameters.values() if isinstance(own, Mapping)]
    yarns = (own for own in by_layer_type or [parameters] if "yarn" in map(own.get, _TYPE_KEYS))
    return max((int(min(own["factor"] * own[_LENGTH], MAX_SIZE)) for own in yarns), default=0)


def _yarn_gain(given: Mapping[str, float]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, given["factor"]))

    if {"mscale", "mscale_all_dim"} <= given.keys():
        return given.get("attention_factor", gain(given["mscale"]) / gain(given["mscale_all_dim"]))
    return given.get("attention_factor", gain(1))


def _yarn(plain: list[float], given: Mapping[str, float], truncate: bool) -> list[float]:
    """Slows the pairs past the one that turns `beta_slow` times in the trained length, keeps those
    before the one that turns `beta_fast` times, and blends in between (Peng et al. 2023)."""
    fast, slow = (
        len(plain) * math.log(given[_LENGTH] / (turns * math.tau), given["rope_theta"])
        for turns in (given.get("beta_fast", 32), given.get("beta_slow", 1))
    )
    if truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(plain) - 1)
    slowed = (min(1, max(0, (pair - fast) / (slow - fast or 0.001))) for pair in range(len(plain)))
    return [
        own * (1 - part + part / given["factor"]) for own, part in zip(plain, slowed, strict=True)
    ]


def _llama3(frequency: float, given: Mapping[str, float]) -> float:
    """Slows the waves that turn rarely within the trained length, and blends in between."""
    turns = given["original_max_position_embeddings"] * frequency / math.tau
    low, high = given["low_freq_factor"], given["high_freq_factor"]
    kept = 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / given["factor"])
