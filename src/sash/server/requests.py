"""The bodies that clients send, and the job that each asks for."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from sash.engine.options import ChatOptions
from sash.errors import SashError
from sash.server.backend import Job
from sash.text.prompt.messages import MAX_DEPTH

MAX_CHOICES = 128  # n times the prompts
MAX_TOP_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_ITEMS = 16_384  # messages, or the parts or calls of one
MAX_TOOLS = MAX_BIASES = 1024

# Fields of OpenAI, vLLM and llama.cpp that would change the output, and values under which they do
# not. Null is as good. Any other field that is unknown is ignored.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(
        """allowed_token_ids audio bad_words chat_template documents function_call functions grammar
        guided_choice guided_grammar guided_json guided_regex json_schema logits_processors lora
        moderation n_predict prompt_embeds prompt_logprobs samplers structural_tag
        structured_outputs suffix thinking_token_budget
        truncate_prompt_tokens web_search_options""".split(),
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
        skip_special_tokens tfs_z
        typical_p""".split(),
        (1,),
    ),
    "add_special_tokens": (),
    "modalities": (["text"],),
    "top_n_sigma": (-1,),
    "verbosity": ("medium",),
}
_SAMPLING = {"temperature", "top_p", "min_p", "ignore_eos", "stop_token_ids"} | {
    f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")
}


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (own.values() if isinstance(own, dict) else own for own in level)
        level = [inner for own in nested for inner in own if isinstance(inner, dict | list)]
        if not level:
            return value
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _at_most(count: int) -> BeforeValidator:
    """Before any item is looked at, since validation holds up every other request."""

    def check(value: Any) -> Any:
        if isinstance(value, list | dict) and len(value) > count:
            raise ValueError(f"it has more than {count:,} items")
        return value

    return BeforeValidator(check)


T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
Few = Annotated[Many[T], _at_most(MAX_ITEMS)]
Json = Annotated[dict[str, Any], AfterValidator(_shallow)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Function(_Part):
    name: str
    arguments: str | Json | None = None


class CustomInput(_Part):
    name: str
    input: str


class Call(_Part):
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: Function | None = None
    custom: CustomInput | None = None


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Few[Json] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Few[Call] | None = None
    tool_call_id: str | None = None
    function_call: Function | None = None
    audio: None = None


class NamedSchema(_Part):
    definition: Json = Field(default_factory=dict, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Json | None = Field(None, alias="schema")  # llama.cpp's spelling

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.definition
        if self.definition is None and self.type == "json_schema":
            raise SashError("a response_format of type json_schema needs its json_schema")
        return self.definition or {"type": "object"}

    @property
    def strict(self) -> bool:
        return bool(self.json_schema and self.json_schema.strict)


class StreamOptions(_Part):
    include_usage: bool | None = None


class TemplateSwitches(_Part):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None
    reasoning_effort: str | None = None


class Body(_Part):
    """What both endpoints take. The engine checks the ranges of its own options."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[TokenId, float], _at_most(MAX_BIASES)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[Many[int], _at_most(MAX_BIASES)] | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None

    def _options(self, top_logprobs: int | None, others: set[str]) -> ChatOptions:
        """`others` are the fields of the other endpoint that would change the output."""
        for key, value in (self.model_extra or {}).items():
            neutral = ([], False) if key in others else _UNSUPPORTED.get(key, (value,))
            if value is not None and value not in neutral:
                raise SashError(f"{key} is not supported here")
        if self.best_of not in (None, 1, self.n):
            raise SashError("best_of is not supported, unless it equals n")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise SashError("max_tokens and max_completion_tokens differ; give one")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        # Clients of vLLM and llama.cpp send -1 for none.
        options = self.model_dump(include=_SAMPLING) | {
            "max_tokens": next(iter(limits - {-1}), None),
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "seed": None if self.seed is None or self.seed == -1 else self.seed % 2**64,
            "stop": stops and [stop for stop in stops if stop],
            "json_schema": self.response_format and self.response_format.wanted_schema(),
            "strict_schema": self.response_format and self.response_format.strict,
            "top_logprobs": top_logprobs,
        }
        return cast(ChatOptions, options)


class ChatBody(Body):
    messages: Annotated[Few[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Top | None = None
    tools: Annotated[Many[Json], _at_most(MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateSwitches | None = None

    def job(self, salt: str) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise SashError("top_logprobs needs logprobs to be true")
        options = self._options(self.top_logprobs, {"echo", "prompt"})
        if options.get("max_tokens") == 0:
            raise SashError("max_tokens must be at least 1")
        options["tools"], options["tool_choice"] = self.tools, self.tool_choice
        options["parallel_tool_calls"] = self.parallel_tool_calls
        switches = self.chat_template_kwargs or TemplateSwitches()
        options["enable_thinking"] = switches.enable_thinking
        options["reasoning_effort"] = switches.reasoning_effort or self.reasoning_effort
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        return Job(options, messages, n=self.n or 1, logprobs=bool(self.logprobs), salt=salt)


class CompletionBody(Body):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    logprobs: Top | None = None
    echo: bool | None = None

    def job(self, salt: str) -> Job:
        options = self._options(self.logprobs, {"messages", "tools", "top_logprobs"})
        if self.max_tokens is None and self.max_completion_tokens is None:
            options["max_tokens"] = None if "max_tokens" in self.model_fields_set else 16
        if options["max_tokens"] == 0 and not self.echo:
            raise SashError("max_tokens must be at least 1, unless echo is true")
        several = (
            isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        )
        prompts = cast(list[str | list[int]], self.prompt if several else [self.prompt])
        job = Job(
            options, (), prompts, self.n or 1, self.logprobs is not None, bool(self.echo), salt
        )
        if job.choices > MAX_CHOICES:
            raise SashError(f"n times the prompts is {job.choices}; the limit is {MAX_CHOICES}")
        return job
