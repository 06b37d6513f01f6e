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
    """The keywords of `generate` and `stream`. None means the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    json_schema: Mapping[str, Any] | None
    top_logprobs: int | None
    progress: Progress | None


class ChatOptions(Options, total=False):
    """Tools and the choice among them are spelt as in OpenAI's API."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    enable_thinking: bool | None
    reasoning_effort: str | None


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None
    filters: Filters
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    top_logprobs: int
    seed: int | None
    stop: tuple[str, ...]
    end_tokens: frozenset[int]
    progress: Progress | None


def resolve(options: Options, defaults: Mapping[str, Any], vocabulary: int) -> Settings:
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
    if given.get("ignore_eos") and (given.get("tools") or "json_schema" in given):
        raise SashError("ignore_eos cannot go with a schema or tools, which need the reply to end")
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
        presence_penalty=_penalty("presence_penalty", given),
        frequency_penalty=_penalty("frequency_penalty", given),
        logit_bias=_biases(given.get("logit_bias", {}), vocabulary),
        top_logprobs=min(whole_number("top_logprobs", given.get("top_logprobs", 0), 0), vocabulary),
        seed=None if seed is None else whole_number("seed", seed, 0),
        stop=stop,
        end_tokens=frozenset() if given.get("ignore_eos") else end_tokens(defaults),
        progress=options.get("progress"),
    )


def end_tokens(defaults: Mapping[str, Any]) -> frozenset[int]:
    ends = defaults.get("eos_token_id")
    return frozenset(ends if isinstance(ends, list) else [] if ends is None else [ends])


def _penalty(name: str, given: Mapping[str, object]) -> float:
    return number_between(name, given.get(name, 0), -2, 2)


def _biases(given: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise SashError("logit_bias must map token ids to numbers")
    biases = {
        whole_number("a token of logit_bias", token, 0): number_between("a bias", bias, -100, 100)
        for token, bias in given.items()
    }
    if (largest := max(biases, default=0)) >= vocabulary:
        raise SashError(f"logit_bias names the token {largest}; the vocabulary has {vocabulary:,}")
    return biases


def _count(name: str, value: object, least: int) -> int:
    """Past a machine word, one count is as endless as another."""
    return min(whole_number(name, value, least), sys.maxsize)
