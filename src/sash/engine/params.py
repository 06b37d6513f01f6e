"""How a request's tokens are chosen, and when it ends."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from sash.engine.options import Trait, check_options, option, options_of
from sash.errors import SashError, number_between, positive_number, shown, whole_number


def _count(name: str, value: object, least: int = 0) -> int:
    """Past a machine word, one count is as endless as another."""
    return min(whole_number(name, value, least), sys.maxsize)


def _strings(name: str, value: object) -> tuple[str, ...]:
    texts = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(text, str) and text for text in texts):
        raise SashError(
            f"{name} must be one or more strings, none of them empty, not {shown(value)}"
        )
    return texts


def _token_ids(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        raise SashError(f"{name} must be a list of token ids")
    return tuple(whole_number(f"a token of {name}", token, 0) for token in value)


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise SashError(f"{name} must map token ids to numbers")
    biases = (number_between("a bias", bias, -100, 100) for bias in value.values())
    return dict(zip(_token_ids(name, list(value)), biases, strict=True))


_share, _penalty = partial(number_between, low=0, high=1), partial(number_between, low=-2, high=2)
_FILTER: tuple[Trait, ...] = ("kernel", "stored", "samples")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = option(
        None,
        "The most new tokens. By default as many as fit, and for a plain text 1024.",
        partial(_count, least=1),
    )
    min_tokens: int = option(0, "The fewest new tokens before it may end.", _count)
    thinking_token_budget: int | None = option(
        None, "The most tokens of reasoning, after which the model must answer.", _count
    )
    temperature: float = option(
        1.0, "0 is greedy.", partial(number_between, low=0, high=1e6), *_FILTER
    )
    top_k: int = option(0, "Keep the k likeliest tokens.", _count, *_FILTER)
    top_p: float = option(1.0, "Keep the likeliest tokens up to this mass.", _share, *_FILTER)
    min_p: float = option(
        0.0, "Keep tokens at least this share as likely as the best.", _share, *_FILTER
    )
    repetition_penalty: float = option(
        1.0, "Divides the logits of tokens seen so far.", positive_number, "kernel", "stored"
    )
    repeat_last_n: int | None = option(
        None, "How many of the latest tokens that covers. By default all.", _count, "stored"
    )
    presence_penalty: float = option(
        0.0, "Taken once from each token in the reply.", _penalty, "kernel"
    )
    frequency_penalty: float = option(
        0.0, "Taken for each time that it occurs.", _penalty, "kernel"
    )
    logit_bias: Mapping[int, float] | None = option(None, "Added to logits.", _biases, "no flag")
    top_logprobs: int = option(0, "The likeliest tokens to report at each step.", _count, "no flag")
    seed: int | None = option(None, "Makes sampling repeatable.", partial(whole_number, least=0))
    stop: Sequence[str] = option((), "End before this text. May repeat.", _strings, "stored")
    stop_token_ids: Sequence[int] = option((), "End at this token. May repeat.", _token_ids)
    ignore_eos: bool = option(False, "Go on past the model's end tokens.")
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.min_tokens > (self.max_tokens or self.min_tokens):
            raise SashError(f"min_tokens must be at most max_tokens, {self.max_tokens:,}")

    @cached_property
    def kernel_settings(self) -> dict[str, float]:
        return {o.name: float(getattr(self, o.name)) for o in options_of(self, "kernel")}

    @property
    def unfiltered_settings(self) -> dict[str, float]:
        """Those that draw from the whole distribution, at a temperature of at least 1."""
        temperature = max(1, self.temperature)
        return self.kernel_settings | {
            "temperature": temperature,
            "top_k": 0,
            "top_p": 1,
            "min_p": 0,
        }


def sampling_params(
    given: Mapping[str, Any], stored: Mapping[str, Any], vocabulary: int
) -> SamplingParams:
    """A request's options, completed from the model's generation config."""
    names = {option.name for option in options_of(SamplingParams, "stored")}
    chosen = {name: value for name, value in stored.items() if name in names} | dict(given)
    asks_to_sample = any(option.name in given for option in options_of(SamplingParams, "samples"))
    if not (stored.get("do_sample") or asks_to_sample):
        chosen["temperature"] = 0
    chosen["top_logprobs"] = min(_count("top_logprobs", given.get("top_logprobs", 0)), vocabulary)
    params = SamplingParams(**chosen)
    for name in ("logit_bias", "stop_token_ids"):
        if (token := max(getattr(params, name) or [0])) >= vocabulary:
            raise SashError(
                f"{name} names the token {shown(token)}; the vocabulary has {vocabulary:,}"
            )
    return params
