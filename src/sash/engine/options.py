"""A request's options, checked and completed from the model's generation config."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from sash.errors import SashError, number_between, positive_number, whole_number
from sash.kernels.interface import Filters

Progress = Callable[[int, int], None]

# Keys of a generation config that would change the output, and the value under which they do not.
_NEUTRAL = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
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
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
}


class Options(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `chat`. None means the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    progress: Progress | None


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None
    filters: Filters
    repetition_penalty: float
    seed: int | None
    stop: tuple[str, ...]
    end_tokens: frozenset[int]
    progress: Progress | None


def resolve(options: Options, defaults: Mapping[str, Any]) -> Settings:
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(sorted(Options.__optional_keys__))
        raise SashError(f"there is no option {min(unknown)}; the options are {known}")
    for key, neutral in _NEUTRAL.items():
        if defaults.get(key) not in (None, neutral):
            raise SashError(f"the generation config's {key}={defaults[key]!r} is not supported")
    given = {key: value for key, value in options.items() if value is not None}
    stored = {key: value for key, value in defaults.items() if value is not None}
    chosen: dict[str, Any] = {"stop": stored.get("stop_strings", ()), **stored, **given}
    # Asking for a filter is asking to sample, even of a model that is greedy by default.
    if not stored.get("do_sample") and not given.keys() & set(Filters._fields):
        chosen["temperature"] = 0

    stop = chosen["stop"]
    stop = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(text, str) and text for text in stop):
        raise SashError(f"stop must be one or more strings, none of them empty, not {stop!r}")
    ends = [] if given.get("ignore_eos") else stored.get("eos_token_id", [])
    max_tokens, seed = given.get("max_tokens"), given.get("seed")
    return Settings(
        max_tokens=None if max_tokens is None else _count("max_tokens", max_tokens, 1),
        filters=Filters(
            number_between("temperature", chosen.get("temperature", 1), 0, 1e6),
            _count("top_k", chosen.get("top_k", 0), 0),
            number_between("top_p", chosen.get("top_p", 1), 0, 1),
            number_between("min_p", chosen.get("min_p", 0), 0, 1),
        ),
        repetition_penalty=positive_number(
            "repetition_penalty", chosen.get("repetition_penalty", 1)
        ),
        seed=None if seed is None else whole_number("seed", seed, 0),
        stop=stop,
        end_tokens=frozenset(ends if isinstance(ends, list) else [ends]),
        progress=options.get("progress"),
    )


def _count(name: str, value: object, least: int) -> int:
    """Past a machine word, one count is as endless as another."""
    return min(whole_number(name, value, least), sys.maxsize)
