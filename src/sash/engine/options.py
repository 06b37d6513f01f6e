"""A request's options, checked and completed from the model's generation config."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

from sash.errors import SashError, number_between, positive_number, shown, whole_number
from sash.model.generation_config import GenerationConfig

Progress = Callable[[int, int], None]


class Filters(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float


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
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    json_schema: Mapping[str, Any] | None
    strict_schema: bool | None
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
    suppressed: frozenset[int]
    suppressed_first: frozenset[int]
    progress: Progress | None


def resolve(options: Options, config: GenerationConfig, vocabulary: int) -> Settings:
    given = {key: value for key, value in options.items() if value is not None}
    chosen: dict[str, Any] = {"stop": (), **config.options, **given}
    # Asking for a filter is asking to sample, even of a model that is greedy by default.
    if not config.do_sample and not given.keys() & set(Filters._fields):
        chosen["temperature"] = 0

    stop = chosen["stop"]
    stop = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(text, str) and text for text in stop):
        raise SashError(f"stop must be one or more strings, none of them empty, not {shown(stop)}")
    if given.get("ignore_eos") and (given.get("tools") or "json_schema" in given):
        raise SashError("ignore_eos cannot go with a schema or tools, which need the reply to end")
    if not isinstance(stop_ids := given.get("stop_token_ids", ()), list | tuple):
        raise SashError("stop_token_ids must be a list of token ids")
    end_tokens = frozenset(_token("stop_token_ids", token, vocabulary) for token in stop_ids)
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
        end_tokens=end_tokens if given.get("ignore_eos") else end_tokens | config.end_tokens,
        suppressed=config.suppressed,
        suppressed_first=config.suppressed | config.suppressed_first,
        progress=options.get("progress"),
    )


def check_defaults(config: GenerationConfig, vocabulary: int) -> None:
    """At load, or every request would be refused for what none of them asked."""
    try:
        resolve({}, replace(config, do_sample=True), vocabulary)
        if len(config.suppressed | config.suppressed_first) == vocabulary:
            raise SashError("suppress_tokens leaves no token to draw")
    except SashError as error:
        raise SashError(f"in the generation config, {error}") from error


def _penalty(name: str, given: Mapping[str, object]) -> float:
    return number_between(name, given.get(name, 0), -2, 2)


def _biases(given: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise SashError("logit_bias must map token ids to numbers")
    return {
        _token("logit_bias", token, vocabulary): number_between("a bias", bias, -100, 100)
        for token, bias in given.items()
    }


def _token(option: str, value: object, vocabulary: int) -> int:
    if (token := whole_number(f"a token of {option}", value, 0)) >= vocabulary:
        raise SashError(
            f"{option} names the token {shown(token)}; the vocabulary has {vocabulary:,}"
        )
    return token


def _count(name: str, value: object, least: int) -> int:
    """Past a machine word, one count is as endless as another."""
    return min(whole_number(name, value, least), sys.maxsize)
