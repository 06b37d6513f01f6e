"""What the protocols' request bodies share, and the way from a body's bytes to its job."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from sash.engine.inputs import InputProcessor
from sash.engine.options import options_of
from sash.engine.params import SamplingParams
from sash.engine.request import Request, new_request_id
from sash.errors import SashError
from sash.server.errors import ApiError
from sash.server.job import Echo, Job

MAX_CHOICES = 128  # n times the prompts
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 1 << 20  # in all that one response holds at once
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_BIASES = 1024
MAX_BRACKETS = 1 << 20  # each list or object takes many times its bytes once it is parsed

# Fields of OpenAI, vLLM and llama.cpp that would change the output, and values under which they do
# not. Null is as good. Any other field that is unknown is ignored.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(
        """allowed_token_ids audio bad_words chat_template documents function_call functions grammar
        guided_choice guided_grammar guided_json guided_regex json_schema logits_processors lora
        moderation n_predict prompt_embeds prompt_logprobs samplers structural_tag
        structured_outputs suffix thinking_token_budget truncate_prompt_tokens
        web_search_options""".split(),
        ([], ""),
    ),
    **dict.fromkeys(
        """continue_final_message dry_multiplier dynatemp_range include_stop_str_in_output
        min_keep min_tokens mirostat n_probs return_tokens_as_token_ids use_beam_search
        xtc_probability""".split(),
        (0,),
    ),
    **dict.fromkeys(
        """add_generation_prompt include_reasoning length_penalty repeat_penalty
        skip_special_tokens tfs_z typical_p""".split(),
        (1,),
    ),
    # Each of these belongs to one endpoint, and is unknown to the other.
    **dict.fromkeys(["echo", "messages", "prompt", "tools", "top_logprobs"], ([], False)),
    "add_special_tokens": (),
    "modalities": (["text"],),
    "top_n_sigma": (-1,),
    "verbosity": ("medium",),
}

T = TypeVar("T")
Json = dict[str, Any]
List = Annotated[list[T], Field(fail_fast=True)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class NamedSchema(Strict):
    definition: Json = Field(default_factory=dict, alias="schema")
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Json | None = Field(None, alias="schema")  # llama.cpp's spelling

    def options(self) -> Json:
        if self.type == "text":
            return {}
        if named := self.json_schema:
            return {"json_schema": named.definition, "strict_schema": bool(named.strict)}
        if self.definition is None and self.type == "json_schema":
            raise SashError("a response_format of type json_schema needs its json_schema")
        return {"json_schema": self.definition or {"type": "object"}, "strict_schema": False}


class StreamOptions(Strict):
    include_usage: bool | None = None


_SAMPLING: Json = {
    option.name: (option.type | None, Field(None, description=option.help))
    for option in options_of(SamplingParams)
    if option.name != "top_logprobs"  # which each endpoint spells differently
}


class Body(create_model("Sampling", __base__=Strict, **_SAMPLING)):  # type: ignore[misc]
    """Has every field of `SamplingParams`, which checks their ranges."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: Annotated[dict[_TokenId, float], Field(max_length=MAX_BIASES)] | None = None
    stop: _Stop | Annotated[List[_Stop], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[List[int], Field(max_length=MAX_BIASES)] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None

    @abstractmethod
    def job(self, inputs: InputProcessor, owner: int | None) -> Job:
        """`owner` tells the API keys apart."""

    def _options(self, top_logprobs: int | None) -> Json:
        for key, value in (self.model_extra or {}).items():
            if value is not None and value not in _UNSUPPORTED.get(key, (value,)):
                raise SashError(f"{key} is not supported here")
        if self.best_of not in (None, 1, self.n):
            raise SashError("best_of is not supported, unless it equals n")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise SashError("max_tokens and max_completion_tokens differ; give one")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        # Clients of vLLM and llama.cpp send -1 for none.
        return {name: getattr(self, name) for name in _SAMPLING} | {
            "max_tokens": next(iter(limits - {-1}), None),
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "seed": None if self.seed in (None, -1) else self.seed % 2**64,
            "stop": stops and [stop for stop in stops if stop],
            "top_logprobs": top_logprobs,
            **(self.response_format.options() if self.response_format else {}),
        }

    def _job(
        self,
        prompts: Sequence[Request],
        echoes: Sequence[Echo],
        logprobs: bool,
        owner: int | None,
        opening: object,
    ) -> Job:
        """With `n` choices of each prompt. `opening` is what related requests start with."""
        n, salt, params = self.n or 1, _digest([owner, self.cache_salt or ""]), prompts[0].params
        max_tokens = self._within_logprob_limit(prompts) if logprobs else prompts[0].max_tokens
        # Seeds have 64 bits, so no choice repeats that of another seed.
        seeds = [None if params.seed is None else params.seed + (i << 64) for i in range(n)]
        choices = [replace(params, seed=seed) for seed in seeds]
        requests = [
            replace(prompt, params=params, max_tokens=max_tokens, salt=salt, id=new_request_id())
            for prompt in prompts
            for params in choices
        ]
        usage = bool(self.stream_options and self.stream_options.include_usage)
        return Job(
            requests, n, echoes, logprobs, bool(self.stream), usage, _digest([salt, opening])
        )

    def _within_logprob_limit(self, prompts: Sequence[Request]) -> int:
        """The prompts' `max_tokens`, which is lowered if it is only a default."""
        params, max_tokens = prompts[0].params, prompts[0].max_tokens
        tokens = MAX_LOGPROBS // ((self.n or 1) * (1 + params.top_logprobs))
        room = (tokens - sum(len(p.prompt) for p in prompts if p.scores_prompt)) // len(prompts)
        if room < (0 if self.stream else params.max_tokens or min(1, max_tokens)):
            raise SashError(
                f"the response could hold more than {MAX_LOGPROBS:,} log-probabilities; "
                "ask for fewer, or for fewer tokens or choices"
            )
        return max_tokens if self.stream else min(max_tokens, room)


def prepare(
    inputs: InputProcessor, kind: type[Body], data: bytes, model: str, owner: int | None
) -> Job:
    """All the parsing, templating, tokenizing and compiling. It runs in a worker process."""
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        raise SashError(f"the body has more than {MAX_BRACKETS:,} opening brackets")
    try:
        body: Body = kind.model_validate(json.loads(data))
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that was meant.
        fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
        steps = [str(step) for step in fault["loc"] if step not in ("str", "int")]
        param = ".".join(step for step in steps if step.replace("_", "").isalnum())[:200] or None
        raise ApiError(400, f"{param or 'the body'}: {fault['msg']}", None, param) from None
    except (ValueError, RecursionError) as error:
        raise SashError(f"the body is not JSON: {error}") from None
    check_model(body.model, model)
    return body.job(inputs, owner)


def check_model(asked: str | None, served: str) -> None:
    if asked not in (None, "", served):
        message = f"there is no such model; this server has {served}"
        raise ApiError(404, message, "model_not_found", "model")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
