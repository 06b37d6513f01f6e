"""From what a caller asks for to a request. It needs no weights, so any process may do it."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

from sash.checkpoint.interface import Preset
from sash.engine.options import check_names, options_of
from sash.engine.params import SamplingParams, sampling_params
from sash.engine.request import Request, new_request_id
from sash.errors import SashError, prefixed_errors
from sash.model.generation_config import GenerationConfig
from sash.model.vision.image import Image, ImageFormat
from sash.text.chat import ChatFormat
from sash.text.infill import Infill, SourceFile
from sash.text.output_format import ContentSchema, FormatCompiler, OutputFormat
from sash.text.prompt.builder import ChatPrompt
from sash.text.prompt.images import ChatImages
from sash.text.prompt.messages import Turn, read_messages
from sash.text.reply.syntax import ReplySyntax
from sash.text.stops import stop_tokens
from sash.text.tokenizer import Tokenizer
from sash.text.tools import Tools, read_tools

Prompt = str | Sequence[int]
Options = Mapping[str, Any]  # in which None means the default

_SAMPLING = [option.name for option in options_of(SamplingParams)]
_SCHEMA = ["json_schema", "strict_schema"]
_TOOLS = ["tools", "tool_choice", "parallel_tool_calls"]
_TEMPLATE_SWITCHES = ["enable_thinking", "reasoning_effort"]
_CONTINUE = "continue_final_message"
_VARIABLES = "chat_template_kwargs"
_CHAT = [*_TOOLS, *_TEMPLATE_SWITCHES, _VARIABLES, _CONTINUE]
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "chat_template", _CONTINUE}
_DEFAULT_MAX_TOKENS = 1024
_MAX_PREDICTION = 1 << 19  # characters. More would only take time, since no result depends on them


class Limits(NamedTuple):
    vocabulary: int
    positions: int
    max_length: int | None  # None if the model can stream past its positions


class InputProcessor:
    """Any thread may call it."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        defaults: GenerationConfig,
        limits: Limits,
        preset: Preset = Preset(),  # noqa: B008 (it never changes)
        find_image_format: Callable[[], ImageFormat | None] | None = None,
        for_server: bool = False,
    ) -> None:
        self._find_image_format, self._opens_paths = find_image_format, not for_server
        self.tokenizer, self.defaults, self._limits = tokenizer, defaults, limits
        self._vocabulary, self._preset = limits.vocabulary, preset
        self.max_prompt = limits.max_length  # whoever knows the cache's budget may lower it
        self._default_max_tokens = limits.positions if for_server else _DEFAULT_MAX_TOKENS
        with prefixed_errors("in the generation config, "):  # now, and not for every request
            sampling_params({}, {**defaults.options, "do_sample": True}, limits.vocabulary)

    def for_server(self) -> "InputProcessor":
        """A copy that by default samples, and writes while there is room.

        It opens no path that a request names, and it can be pickled.
        """
        defaults = replace(self.defaults, options={**self.defaults.options, "do_sample": True})
        limits = self._limits._replace(max_length=self.max_prompt)
        return InputProcessor(
            self.tokenizer, defaults, limits, self._preset, self._find_image_format, True
        )

    def text(
        self, prompts: Iterable[Prompt], options: Options, numbered: bool = False
    ) -> list[Request]:
        """If they are `numbered`, an error gives the prompt's index."""
        names, suffix = [*_SCHEMA, "suffix"], options.get("suffix")
        blank, requests = self._request(options, names, self._default_max_tokens), []
        if schema := _content_schema(options):
            blank = replace(
                blank, output_format=self.formats.compile(ReplySyntax(), schema, Tools())
            )
        for index, prompt in enumerate(prompts):
            with prefixed_errors(f"prompt {index}: " if numbered else ""):
                if suffix is None:
                    requests.append(replace(blank, prompt=self.tokens(prompt), id=new_request_id()))
                else:
                    requests.append(self.infill(prompt, suffix, {**options, "suffix": None}))
        return requests

    def infill(
        self, prefix: object, suffix: object, options: Options, files: Sequence[SourceFile] = ()
    ) -> Request:
        """Asks for the text between the two."""
        if not (isinstance(prefix, str) and isinstance(suffix, str)):
            raise SashError("with a suffix, both it and the prompt must be text")
        if _content_schema(options):
            raise SashError("a suffix cannot go with a schema")
        blank = self._request(options, [*_SCHEMA, "suffix"], self._default_max_tokens)
        tokens = self.tokens(self._infill.prompt(prefix, suffix, files, self.max_prompt))
        ends = frozenset() if blank.params.ignore_eos else self._infill.end_tokens
        return replace(blank, prompt=tokens, end_tokens=blank.end_tokens | ends)

    def sampling(self, options: Options) -> SamplingParams:
        """A request's options, completed with the model's."""
        given = {name: options[name] for name in _SAMPLING if options.get(name) is not None}
        return sampling_params(
            {**self._preset.options, **given}, self.defaults.options, self._vocabulary
        )

    def chat(self, messages: object, options: Options) -> Request:
        blank = self._request(options, _SCHEMA + _CHAT, self._limits.positions)
        tools, schema = read_tools(*map(options.get, _TOOLS)), _content_schema(options)
        prompt, syntax, images = self._chat_prompt(messages, tools, options, self.max_prompt)
        if continues := bool(options.get(_CONTINUE)):
            if schema or tools.callable:
                raise SashError(
                    "a final assistant message cannot be continued under a schema, "
                    "or with tools that may be called"
                )
            output_format = OutputFormat(ReplySyntax(content=syntax.content))
        else:
            may_reason = _template_variables(options)["enable_thinking"] is not False
            output_format = self.formats.compile(
                syntax, schema, tools, prompt.in_reasoning, may_reason
            )
        tokens = self.tokens(prompt.tokens)
        return replace(
            blank,
            prompt=tokens,
            output_format=output_format,
            continues_prompt=continues,
            images=images,
        )

    def chat_tokens(self, messages: object, options: Options) -> list[int]:
        """The prompt that `chat` would make, however long it is."""
        return list(self.chat_prompt(messages, options).prompt)

    def chat_prompt(self, messages: object, options: Options) -> Request:
        """The same with its images, as a request that asks for nothing."""
        tools = read_tools(*map(options.get, _TOOLS))
        prompt, _, images = self._chat_prompt(messages, tools, options, None)
        return Request(prompt.tokens, SamplingParams(), 0, images=images)

    def tokens(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt, str):
            prompt = (
                self.require_tokenizer("a text prompt").encode(prompt, self.max_prompt)
                if prompt
                else []
            )
        return token_ids(prompt, self._vocabulary, "prompt")

    def digest(self) -> str:
        """Of all that it adds to a request: the vocabulary, the templates and the defaults."""
        tokenizer, defaults = self.tokenizer, self.defaults
        text = tokenizer and [
            tokenizer.backend.to_str(),
            tokenizer.named_tokens,
            tokenizer.templates,
        ]
        preset = self._preset if any(self._preset) else ()
        described = json.dumps([text, asdict(defaults), *preset], sort_keys=True, default=sorted)
        return hashlib.sha256(described.encode()).hexdigest()

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        return required(self.tokenizer, purpose)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.require_tokenizer("chat"))

    @cached_property
    def formats(self) -> FormatCompiler:
        return FormatCompiler(
            self.require_tokenizer("a schema"), self._vocabulary, self._end_tokens
        )

    @cached_property
    def image_format(self) -> ImageFormat | None:
        """None if the model cannot see."""
        return self._find_image_format() if self._find_image_format else None

    @cached_property
    def _infill(self) -> Infill:
        return Infill(self.require_tokenizer("a suffix"))

    @cached_property
    def _end_tokens(self) -> frozenset[int]:
        """With those of the tokenizer and the template, which generation configs often omit."""
        named = {self.tokenizer.end_token, *self.chat_format.end_tokens} if self.tokenizer else ()
        return self.defaults.end_tokens | {
            t for t in named if t is not None and t < self._vocabulary
        }

    def _chat_prompt(
        self, messages: object, tools: Tools, options: Options, most: int | None
    ) -> tuple[ChatPrompt, ReplySyntax, Sequence[Image]]:
        continues = bool(options.get(_CONTINUE))
        images = ChatImages(lambda: self.image_format, self._opens_paths)
        turns, (_, system, examples) = read_messages(messages, images), self._preset
        own = turns[:1] if turns[0].role in ("system", "developer") else []
        opening = own or ([Turn("system", system)] if system else [])
        turns = [*opening, *(read_messages(examples) if examples else ()), *turns[len(own) :]]
        variables = _template_variables(options)
        prompt, syntax = self.chat_format.prompt(
            turns, tools, variables, most, continues, images.framed
        )
        tokens, placed = images.placed(prompt.tokens, self.require_tokenizer("chat"))
        return prompt._replace(tokens=tokens), syntax, placed

    def _request(
        self, options: Options, other_names: list[str], default_max_tokens: int
    ) -> Request:
        """With no prompt yet."""
        check_names(options, [*_SAMPLING, "prediction", *other_names])
        params = self.sampling(options)
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name) and (options.get("tools") or _content_schema(options)):
                raise SashError(
                    f"{name} cannot go with a schema or tools, which need the reply to end"
                )
        ends = {*params.stop_token_ids, *(() if params.ignore_eos else self._end_tokens)}
        if params.stop:
            ends |= stop_tokens(params.stop, self.require_tokenizer("a stop string"))
        max_tokens = params.max_tokens or max(default_max_tokens, params.min_tokens)
        prediction = self._predicted(options.get("prediction"))
        return Request((), params, max_tokens, frozenset(ends), prediction=prediction)

    def _predicted(self, prediction: Prompt | None) -> Sequence[int]:
        with prefixed_errors("prediction: "):
            if isinstance(prediction, str) and prediction:
                tokenizer = self.require_tokenizer("text")
                prediction = tokenizer.encode_piece(prediction[:_MAX_PREDICTION])
            if prediction is None or (isinstance(prediction, Sized) and len(prediction) == 0):
                return ()
            return self.tokens(prediction)


def _template_variables(options: Options) -> dict[str, Any]:
    if not isinstance(given := options.get(_VARIABLES) or {}, Mapping):
        raise SashError(f"{_VARIABLES} must map the names of variables to their values")
    if taken := _OWN_VARIABLES & given.keys():
        raise SashError(f"{_VARIABLES} cannot set {min(taken)}, which is the request's own")
    variables = {name: options.get(name) for name in _TEMPLATE_SWITCHES}
    variables |= {name: value for name, value in given.items() if value is not None}
    effort, thinks = variables["reasoning_effort"], variables["enable_thinking"]
    if not (isinstance(effort, str | None) and isinstance(thinks, bool | None)):
        raise SashError("reasoning_effort must be text, and enable_thinking true or false")
    if thinks is None and effort:
        variables["enable_thinking"] = effort != "none"
    return variables


def _content_schema(options: Options) -> ContentSchema | None:
    if (definition := options.get("json_schema")) is None:
        return None
    return ContentSchema(definition, strict=options.get("strict_schema") is not False)


def required(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise SashError(f"{purpose} needs a tokenizer, and this model has none; use token ids")
    return tokenizer


def token_ids(given: Any, vocabulary: int, noun: str) -> Sequence[int]:
    if isinstance(given, bytes | bytearray):
        raise SashError(f"a {noun} must be text or a list of token ids, not bytes")
    try:
        tokens = array("q", given)
    except (TypeError, OverflowError) as error:
        raise SashError(f"a {noun} must be text or a list of token ids: {error}") from error
    if not tokens:
        raise SashError(f"the {noun} is empty")
    if min(tokens) < 0 or max(tokens) >= vocabulary:
        index = next(i for i, token in enumerate(tokens) if not 0 <= token < vocabulary)
        raise SashError(
            f"the token id {tokens[index]} at index {index} "
            f"is outside the vocabulary of {vocabulary:,}"
        )
    return array("i", tokens)
