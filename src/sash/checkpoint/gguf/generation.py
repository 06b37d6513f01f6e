"""A GGUF file's defaults for generation, as generation_config.json would spell them."""

import struct
from contextlib import suppress
from typing import Any

from sash.checkpoint.gguf.metadata import Metadata
from sash.checkpoint.gguf.tokens import PREFIX, read_tokens
from sash.errors import SashError, shown

_SAMPLING = "general.sampling."
_NUMBERS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p"}
_FLOAT32 = struct.Struct("<f")


def generation_config(metadata: Metadata) -> dict[str, Any]:
    config = _sampling(metadata) | _penalty(metadata)
    if (tokens := read_tokens(metadata)) and tokens.ends:
        config["eos_token_id"] = tokens.ends
    if suppressed := metadata.items(f"{PREFIX}suppress_tokens", int):
        config["suppress_tokens"] = suppressed
    return config


def _sampling(metadata: Metadata) -> dict[str, Any]:
    for name, kind in (("mirostat", int), ("xtc_probability", float), ("sequence", str)):
        if value := metadata.get(_SAMPLING + name, kind, None):
            raise SashError(f"{_SAMPLING}{name}={shown(value)} is not supported")
    config: dict[str, Any] = {
        option: _shortest(number)
        for name, option in _NUMBERS.items()
        if (number := metadata.get(_SAMPLING + name, float, None)) is not None
    }
    if (top_k := metadata.get(f"{_SAMPLING}top_k", int, None)) is not None:
        config["top_k"] = max(top_k, 0)
    if config.get("temperature", 1) < 0:  # greedy, like 0
        config["temperature"] = 0.0
    # The format has no do_sample. A model that says how to sample expects it.
    return config and config | {"do_sample": config.get("temperature") != 0}


def _penalty(metadata: Metadata) -> dict[str, Any]:
    penalty = metadata.get(f"{_SAMPLING}penalty_repeat", float, 1.0)
    span = metadata.get(f"{_SAMPLING}penalty_last_n", int, -1)
    if penalty == 1 or span == 0:
        return {}
    return {"repetition_penalty": _shortest(penalty)} | (
        {"repeat_last_n": span} if span > 0 else {}
    )


def _shortest(number: float) -> float:
    """The shortest decimal that is the same float32: 0.95 for 0.949999988079071."""
    for digits in range(1, 10):
        short = float(f"{number:.{digits}g}")
        with suppress(OverflowError):
            if _FLOAT32.unpack(_FLOAT32.pack(short))[0] == number:
                return short
    return number
