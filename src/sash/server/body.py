"""What the protocols' request bodies share, and the way from a body's bytes to its job."""

import hashlib
import json
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, field_validator

from sash.engine.inputs import InputProcessor
from sash.engine.options import options_of
from sash.engine.params import SamplingParams
from sash.engine.request import Request
from sash.errors import SashError, shown
from sash.server.errors import ApiError
from sash.server.job import Job

MAX_ITEMS = 16_384  # messages, or the parts or calls of one
MAX_TOOLS = 1024
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_BIASES = 1024
MAX_BRACKETS = 1 << 20  # each list or object takes many times its bytes once it is parsed
MAX_DEPTH = 128

# Fields of OpenAI, Anthropic, vLLM and llama.cpp that would change the output, and values under
# which they do not. Null is as good. Any other field that is unknown is ignored.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(
        """allowed_token_ids audio bad_words chat_template compaction container conversation
        documents function_call functions grammar guided_choice guided_grammar guided_json
        guided_regex json_schema logits_processors lora max_tokens_per_doc mcp_servers moderation
        n_predict output_dimension rank_fields
        prompt_embeds prompt_logprobs samplers structural_tag structured_outputs suffix thread
        truncate_prompt_tokens web_search_options""".split(),
        ([], ""),
    ),
    **dict.fromkeys(
        """background dry_multiplier dynatemp_range include_stop_str_in_output min_keep mirostat
        n_probs return_tokens_as_token_ids use_beam_search xtc_probability""".split(),
        (0,),
    ),
    **dict.fromkeys(
        """add_generation_prompt best_of include_reasoning length_penalty n tfs_z
        typical_p""".split(),
        (1,),
    ),
    # Each of these belongs to some endpoints, and is unknown to the others.
    **dict.fromkeys(
        """continue_final_message echo input instructions logprobs messages output_config
        output_format previous_response_id prompt response_format system text tools
        top_logprobs""".split(),
        ([], {}, "", False),
    ),
    "add_special_tokens": (),
    "modalities": (["text"],),
    "tool_choice": ("none", "auto"),
    "top_n_sigma": (-1,),
    "verbosity": ("medium",),
}

_OTHER_NAMES = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens"),
    "repetition_penalty": ("repeat_penalty",),
    "thinking_token_budget": ("reasoning_budget_tokens", "thinking_budget_tokens"),
}
_LLAMA_CPP_LAST_N = 64  # the tokens that its repeat_penalty covers
_UNLIMITED_BY_MINUS_ONE = (
    "max_tokens",
    "seed",
    "thinking_token_budget",
)

Json = dict[str, Any]
T = TypeVar("T")  # not `type` statements, which would give each list a name in the API's schema
List = Annotated[list[T], Field(fail_fast=True)]
Items = Annotated[List[T], Field(max_length=MAX_ITEMS)]
ToolList = Annotated[List[Json], Field(max_length=MAX_TOOLS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[List[_Stop], Field(max_length=MAX_STOPS)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Body(Strict):
    model_config = ConfigDict(extra="allow")

    takes: ClassVar[type] = InputProcessor  # the inputs of the kind of model that it is for

    model: str | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _whole_numbers(cls, value: object) -> object:
        """In JSON, 5.0 is an integer too, and data frames write it so."""
        return int(value) if isinstance(value, float) and value.is_integer() else value

    @abstractmethod
    def prepare(self, inputs: Any, owner: str | None) -> Job | str:
        """The job, or the answer's JSON if it needs no engine. `owner` tells API keys apart."""


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Prediction(Strict):
    type: Literal["content"]
    content: str | Items[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


_SAMPLING: Json = {
    option.name: (option.type | None, Field(None, description=option.help))
    for option in options_of(SamplingParams)
    if option.name != "top_logprobs"  # which each endpoint spells differently
}


class GenerationBody(create_model("Sampling", __base__=Body, **_SAMPLING)):  # type: ignore[misc]
    """Has every field of `SamplingParams`, which checks their ranges."""

    logit_bias: Annotated[dict[_TokenId, float], Field(max_length=MAX_BIASES)] | None = None
    stop: _Stop | Stops | None = None
    stop_token_ids: Annotated[List[int], Field(max_length=MAX_BIASES)] | None = None
    prediction: Prediction | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    # Other protocols' names, which every route takes.
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    stop_sequences: Stops | None = None
    repeat_penalty: float | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget_tokens: int | None = None

    def _options(self) -> Json:
        options = {name: getattr(self, name) for name in _SAMPLING}
        for name, others in _OTHER_NAMES.items():
            options[name] = one_of(name, options[name], *(getattr(self, other) for other in others))
        if self.repeat_penalty is not None and self.repeat_last_n is None:
            options["repeat_last_n"] = _LLAMA_CPP_LAST_N
        if self.top_k == -1:  # clients of vLLM and llama.cpp send -1 for no limit
            options["top_k"] = 0
        if self.repeat_last_n == -1:  # not None, which would take the model's default
            options["repeat_last_n"] = sys.maxsize
        for name in _UNLIMITED_BY_MINUS_ONE:
            options[name] = None if options[name] == -1 else options[name]
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if self.stop_sequences:
            stops = [*(stops or ()), *self.stop_sequences]
        return options | {
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "seed": options["seed"] and options["seed"] % 2**64,
            "stop": stops and [stop for stop in stops if stop],
            "prediction": self.prediction and self.prediction.text,
        }

    def _job(self, requests: Sequence[Request], owner: str | None, opening: object) -> Job:
        """`opening` is what related requests start with."""
        salt = _digest([owner, self.cache_salt or ""])
        # Clients ask for the most that some other model could write, so it is only a ceiling.
        params = replace(requests[0].params, max_tokens=None)
        requests = [replace(request, params=params, salt=salt) for request in requests]
        return Job(
            requests, bool(self.stream), _digest([salt, opening]), images=len(requests[0].images)
        )


def one_of[T](name: str, *values: T | None) -> T | None:
    if len(given := set(values) - {None}) > 1:
        raise SashError(f"{name} is given under two names, which differ; give one")
    return next(iter(given), None)


def unsupported(noun: str, part: object, where: str) -> SashError:
    """For a part of a request that fits none of the forms that Sash reads."""
    kind = shown(part.get("type")) if isinstance(part, dict) else "none"
    return SashError(
        f"{where} has {noun} of type {kind}, which is not supported or lacks a field; "
        "Sash reads only text and inline images, "
        "and calls only tools that the client defines and runs"
    )


def prepare(
    inputs: object, kind: type[Body], data: bytes, names: Sequence[str], owner: str | None
) -> Job | str:
    """All the parsing, templating, tokenizing and compiling. It runs in a worker process."""
    body = read_body(kind, parse_json(data))
    check_model(body.model, names, names[:1])
    return prepare_body(body, inputs, owner)


def parse_json(data: bytes) -> object:
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        raise SashError(f"the body has more than {MAX_BRACKETS:,} opening brackets")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SashError(f"the body is not JSON: {error}") from None


def prepare_body(body: Body, inputs: object, owner: str | None) -> Job | str:
    if isinstance(inputs, body.takes):
        return body.prepare(inputs, owner)
    if isinstance(inputs, InputProcessor):
        raise SashError("this route is for encoders, and this model is a decoder; name another")
    raise SashError("this model is an encoder: it answers only /v1/embeddings or /v1/rerank")


def read_body(kind: type[Body], parsed: object) -> Body:
    _check_depth(parsed)
    try:
        body = kind.model_validate(parsed)
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that was meant.
        fault = max(error.errors(), key=lambda f: (len(f["loc"]), not f["type"].endswith("_type")))
        steps = [
            str(step)
            for step in fault["loc"]
            if step not in ("str", "int", "Reasoning", "Thinking")
        ]
        param = ".".join(step for step in steps if step.replace("_", "").isalnum())[:200] or None
        raise ApiError(400, f"{param or 'the body'}: {fault['msg']}", None, param) from None
    for key, value in (body.model_extra or {}).items():
        if value is not None and value not in _UNSUPPORTED.get(key, (value,)):
            raise SashError(f"{key} is not supported here")
    return body


def _check_depth(parsed: object) -> None:
    level = [parsed]
    for _ in range(MAX_DEPTH):
        nested = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        level = list(chain.from_iterable(nested))
    if level:
        raise SashError(f"the body is nested more than {MAX_DEPTH} deep")


def check_model(asked: str | None, names: Sequence[str], shown: Sequence[str]) -> None:
    if asked and asked not in names:
        message = f"there is no such model; this server has {', '.join(shown)}"
        raise ApiError(404, message, "model_not_found", "model")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
