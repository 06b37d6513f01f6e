"""From what a caller asks for to a request that is known to be possible. No work starts here."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from sash.engine.options import ChatOptions, Options, Settings, resolve
from sash.engine.reader import Reader
from sash.engine.request import Request
from sash.engine.runner import Runner
from sash.engine.sampler import Sampler
from sash.errors import SashError
from sash.model.generation_config import GenerationConfig
from sash.text.chat import ChatFormat
from sash.text.output_format import ContentSchema, FormatCompiler, OutputFormat
from sash.text.prompt.messages import Message
from sash.text.reply.syntax import ReplySyntax
from sash.text.stops import stop_tokens
from sash.text.tokenizer import Tokenizer
from sash.text.tools import Tools, read_tools

Prompt = str | Sequence[int]

DEFAULT_MAX_TOKENS = 1024

_TEMPLATE_SWITCHES = ("enable_thinking", "reasoning_effort")


class Intake:
    """Any thread may call this, also during a step."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer | None,
        defaults: GenerationConfig,
        max_tokens: int = DEFAULT_MAX_TOKENS,
    ) -> None:
        self._runner, self.spec, self._tokenizer = runner, runner.decoder.spec, tokenizer
        self.defaults, self._max_tokens = defaults, max_tokens

    def tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise SashError(f"{purpose} needs a tokenizer, and this model has none; use token ids")
        return self._tokenizer

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer("chat"))

    @cached_property
    def _config(self) -> GenerationConfig:
        """With the end tokens of the tokenizer and the template, which checkpoints often omit."""
        if self._tokenizer is None:
            return self.defaults
        named = {self._tokenizer.end_token, *self.chat_format.end_tokens}
        ends = {token for token in named if token is not None and token < self.spec.vocabulary}
        return replace(self.defaults, end_tokens=self.defaults.end_tokens | ends)

    @cached_property
    def _formats(self) -> FormatCompiler:
        tokenizer = self.tokenizer("a schema")
        return FormatCompiler(tokenizer, self.spec.vocabulary, self._config.end_tokens)

    def tokens(self, prompt: Prompt, fitting: bool = True) -> Sequence[int]:
        if isinstance(prompt, str):
            most = self.spec.max_length
            prompt = self.tokenizer("a text prompt").encode(prompt, most) if prompt else []
        if isinstance(prompt, bytes | bytearray):
            raise SashError("a prompt must be text or a list of token ids, not bytes")
        try:
            tokens = array("q", prompt)
        except (TypeError, OverflowError) as error:
            raise SashError(f"a prompt must be text or a list of token ids: {error}") from error
        if not tokens:
            raise SashError("the prompt is empty")
        size = self.spec.vocabulary
        if min(tokens) < 0 or max(tokens) >= size:
            index = next(i for i, token in enumerate(tokens) if not 0 <= token < size)
            raise SashError(
                f"the token id {tokens[index]} at index {index} "
                f"is outside the vocabulary of {size:,}"
            )
        if fitting:
            self._runner.check_prompt(len(tokens))
        return tokens

    def for_text(self, options: Options) -> tuple[Settings, OutputFormat]:
        settings = self._settings(options, Options.__optional_keys__)
        if (schema := _content_schema(options)) is None:
            return settings, OutputFormat()
        return settings, self._formats.compile(ReplySyntax(), schema, Tools())

    def for_chat(
        self, messages: Sequence[Message], options: ChatOptions
    ) -> tuple[Sequence[int], Settings, OutputFormat]:
        settings = self._settings(options, ChatOptions.__optional_keys__)
        switches = {key: options.get(key) for key in _TEMPLATE_SWITCHES}
        tools = read_tools(*map(options.get, ("tools", "tool_choice", "parallel_tool_calls")))
        prompt, syntax = self.chat_format.prompt(messages, tools, switches, self.spec.max_length)
        tokens = self.tokens(prompt.tokens)
        may_reason = switches["enable_thinking"] is not False
        output_format = self._formats.compile(
            syntax, _content_schema(options), tools, prompt.in_reasoning, may_reason
        )
        return tokens, settings, output_format

    def reader(
        self,
        tokens: Sequence[int],
        settings: Settings,
        output_format: OutputFormat,
        *,
        continues: bool,
        score: bool = False,
        salt: str = "",
    ) -> Reader:
        """If the new text `continues` the prompt's, its first token may bring a space."""
        given = settings.max_tokens
        wanted = self._max_tokens if given is None else given
        count = self._runner.new_tokens(len(tokens), wanted, given is not None, score)
        constraint = output_format.constraint(count)
        sampler = Sampler(self._runner.decoder.kernels, settings, tokens, constraint)
        request = Request(
            tokens,
            sampler if count else None,
            count,
            settings.end_tokens,
            score=score,
            top=settings.top_logprobs,
            salt=salt,
        )
        context = tokens if continues else ()
        return Reader(request, settings.stop, self._tokenizer, context, output_format)

    def _settings(self, options: Options, names: frozenset[str]) -> Settings:
        if unknown := options.keys() - names:
            known = ", ".join(sorted(names))
            raise SashError(f"there is no option {min(unknown)}; the options are {known}")
        settings = resolve(options, self._config, self.spec.vocabulary)
        if not settings.stop:
            return settings
        stops = stop_tokens(settings.stop, self.tokenizer("a stop string"))
        return replace(settings, end_tokens=settings.end_tokens | stops)


def _content_schema(options: Options) -> ContentSchema | None:
    if (definition := options.get("json_schema")) is None:
        return None
    return ContentSchema(definition, strict=options.get("strict_schema") is not False)
