"""Rotary frequencies from a config's RoPE parameters, in double precision."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from sash.errors import SashError, number_between, positive_number, shown
from sash.model.spec import MAX_SIZE

# Which features of a head form a rotated pair.
Pairing = Literal["halves", "halves of a part", "neighbours"]

_TYPE_KEYS = ("rope_type", "type")
TRAINED_LENGTH = "original_max_position_embeddings"
_YARN_SCALE_KEYS = ("attention_factor", "mscale", "mscale_all_dim")
# For each rope_type: its required keys, and its optional keys.
_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", TRAINED_LENGTH}, set()),
    "proportional": (set(), {"factor", "partial_rotary_factor"}),
    "yarn": ({"factor", TRAINED_LENGTH}, {*_YARN_SCALE_KEYS, "beta_fast", "beta_slow", "truncate"}),
}
# Published YaRN blocks carry these from other programs. transformers reads none of them.
_IGNORED_YARN_KEYS = {"attn_factor", "finetuned"}


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]  # one for each pair; 0 for pairs that are not rotated
    attention_factor: float  # scales both queries and keys
    feature_order: tuple[int, ...]


def read_rotary(
    parameters: Mapping[str, Any], head_size: int, pairing: Pairing = "halves"
) -> Rotary:
    kind = _rope_type(parameters)
    if "longrope" in kind:
        raise SashError(
            "longrope is not supported: it changes its frequencies once a sequence grows long, "
            "so results would depend on how the sequence was cut into chunks"
        )
    if kind not in _KEYS:
        raise SashError(f"the rope_type {kind!r} is not supported; Sash has {', '.join(_KEYS)}")
    needed, optional = _KEYS[kind]
    present = {key: value for key, value in parameters.items() if value is not None}
    fraction = number_between(
        "partial_rotary_factor", present.pop("partial_rotary_factor", 1), 0, 1
    )
    rest = present.keys() - {*_TYPE_KEYS, "rope_theta", *needed, *optional}
    rest -= _IGNORED_YARN_KEYS if kind == "yarn" else set()
    if fraction != 1 and kind != "proportional" and pairing != "halves of a part":
        rest.add("partial_rotary_factor")
    if rest:
        raise SashError(f"the config key {min(rest)} is not supported with rope_type {kind!r}")
    half, rotated_pairs = head_size // 2, int(head_size * fraction) // 2
    if head_size % 2 or (kind != "proportional" and int(head_size * fraction) % 2):
        raise SashError(
            f"rotary positions need an even width, and head_dim is {head_size} "
            f"with partial_rotary_factor {fraction:g}"
        )

    present = {
        key: value for key, value in present.items() if value or not key.startswith("mscale")
    }
    numbers = {"rope_theta", *needed, *(optional & present.keys() - {"truncate"})}
    given = {key: positive_number(key, present.get(key)) for key in numbers}
    span = half if kind == "proportional" else rotated_pairs
    truncate = present.get("truncate", True)
    if truncate not in (True, False):
        raise SashError(f"truncate must be true or false, not {shown(truncate)}")
    try:
        plain = [given["rope_theta"] ** (-i / span) for i in range(rotated_pairs)]
        frequencies, gain = _scaled(kind, plain, given, truncate)
        finite = all(map(math.isfinite, [*frequencies, gain**2]))
    except (ArithmeticError, ValueError):  # an overflow, or a logarithm outside its domain
        finite = False
    if not finite:
        raise SashError(f"RoPE cannot be computed from {dict(sorted(given.items()))}")

    order: list[int] = []
    if pairing == "neighbours":
        order = [*neighbours_order(head_size)]
    elif span < half:
        unrotated = range(2 * rotated_pairs, head_size)
        order = [
            *range(rotated_pairs),
            *unrotated[::2],
            *range(rotated_pairs, 2 * rotated_pairs),
            *unrotated[1::2],
        ]
    return Rotary((*frequencies, *[0.0] * (half - rotated_pairs)), gain, tuple(order))


def neighbours_order(head_size: int) -> tuple[int, ...]:
    return (*range(0, head_size, 2), *range(1, head_size, 2))


def needs_trained_length(parameters: Mapping[str, Any]) -> bool:
    kind = _rope_type(parameters)
    return kind in _KEYS and TRAINED_LENGTH in _KEYS[kind][0]


def scaled_positions(parameters: Mapping[str, Any]) -> int:
    """The context length that YaRN extends to, or 0 without YaRN.

    Qwen's long-context instructions add the YaRN block but leave `max_position_embeddings`
    unchanged.
    """
    if _rope_type(parameters) != "yarn":
        return 0
    factor, length = (
        positive_number(key, parameters.get(key)) for key in ("factor", TRAINED_LENGTH)
    )
    return int(min(factor * length, MAX_SIZE))


def _rope_type(parameters: Mapping[str, Any]) -> str:
    # transformers saves Gemma 3's rope_type as "default" beside the "type" that it was given.
    spellings = {str(parameters[key]) for key in _TYPE_KEYS if parameters.get(key) is not None}
    return " and ".join(sorted(spellings - {"default"})) or "default"


def _scaled(
    kind: str, plain: list[float], given: Mapping[str, float], truncate: bool
) -> tuple[list[float], float]:
    """The frequencies, and the attention factor."""
    if kind == "yarn":
        return _yarn(plain, given, truncate), _yarn_attention_factor(given)
    if kind == "llama3":
        return [_llama3(frequency, given) for frequency in plain], 1.0
    return [frequency / given.get("factor", 1) for frequency in plain], 1.0


def _yarn_attention_factor(given: Mapping[str, float]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, given["factor"]))

    if {"mscale", "mscale_all_dim"} <= given.keys():
        return given.get("attention_factor", gain(given["mscale"]) / gain(given["mscale_all_dim"]))
    return given.get("attention_factor", gain(1))


def _yarn(plain: list[float], given: Mapping[str, float], truncate: bool) -> list[float]:
    """YaRN's frequency scaling (Peng et al. 2023).

    Pairs that make fewer than `beta_slow` rotations in the trained length are divided by `factor`,
    those that make more than `beta_fast` are kept, and a linear ramp blends those in between.
    """
    fast, slow = (
        len(plain) * math.log(given[TRAINED_LENGTH] / (turns * math.tau), given["rope_theta"])
        for turns in (given.get("beta_fast", 32), given.get("beta_slow", 1))
    )
    if truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(plain) - 1)
    ramp = (min(1, max(0, (pair - fast) / (slow - fast or 0.001))) for pair in range(len(plain)))
    return [
        frequency * (1 - part + part / given["factor"])
        for frequency, part in zip(plain, ramp, strict=True)
    ]


def _llama3(frequency: float, given: Mapping[str, float]) -> float:
    """Llama 3's scaling: divides low frequencies by `factor`, keeps high ones, blends the rest."""
    turns = given[TRAINED_LENGTH] * frequency / math.tau
    low, high = given["low_freq_factor"], given["high_freq_factor"]
    kept = 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / given["factor"])
