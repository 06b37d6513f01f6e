"""From what a caller asks for to a request that is known to be possible. No work starts here."""

from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from sash.engine.form import Form, Forms
from sash.engine.options import ChatOptions, Options, Settings, end_tokens, resolve
from sash.engine.reader import Reader
from sash.engine.request import Request
from sash.engine.runner import Runner
from sash.engine.sampler import Sampler
from sash.engine.tokenizer import Message, Tokenizer
from sash.errors import SashError

Prompt = str | Sequence[int]

DEFAULT_MAX_TOKENS = 1024

_TEMPLATE_SWITCHES = ("enable_thinking", "reasoning_effort")


class Intake:
    """`defaults` is the generation config. Any thread may call this, also during a step."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer | None,
        defaults: Mapping[str, Any],
        max_tokens: int = DEFAULT_MAX_TOKENS,
    ) -> None:
        self._runner, self.spec, self._tokenizer = runner, runner.decoder.spec, tokenizer
        self.defaults, self._max_tokens = defaults, max_tokens

    def tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise SashError(f"{purpose} needs a tokenizer, and this model has none; use token ids")
        return self._tokenizer

    @cached_property
    def forms(self) -> Forms:
        tokenizer = self.tokenizer("a schema")
        return Forms(tokenizer, self.spec.vocabulary, end_tokens(self.defaults))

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

    def for_text(self, options: Options) -> tuple[Settings, Form]:
        settings = self._settings(options, Options.__optional_keys__)
        schema = options.get("json_schema")
        return settings, Form() if schema is None else self.forms.of_text(schema)

    def for_chat(
        self, messages: Sequence[Message], options: ChatOptions
    ) -> tuple[Sequence[int], Settings, Form]:
        if not isinstance(messages, list | tuple) or not messages:
            raise SashError("messages must be a list with at least one message")
        tokenizer = self.tokenizer("chat")
        settings = self._settings(options, ChatOptions.__optional_keys__)
        switches = {key: options.get(key) for key in _TEMPLATE_SWITCHES}
        tools = options.get("tools") or None
        tokens = tokenizer.encode_chat(messages, self.spec.max_length, tools, switches)
        return self.tokens(tokens), settings, self.forms.of_chat(tokens, options)

    def reader(
        self,
        tokens: Sequence[int],
        settings: Settings,
        form: Form,
        *,
        continues: bool,
        score: bool = False,
        salt: str = "",
    ) -> Reader:
        """If the new text `continues` the prompt's, its first token may bring a space."""
        given = settings.max_tokens
        wanted = self._max_tokens if given is None else given
        count = self._runner.new_tokens(len(tokens), wanted, given is not None, score)
        sampler = Sampler(self._runner.decoder.kernels, settings, tokens, form.constraint())
        request = Request(
            tokens,
            sampler if count else None,
            count,
            settings.end_tokens,
            score=score,
            top=settings.top_logprobs,
            salt=salt,
        )
        return Reader(request, settings.stop, self._tokenizer, tokens if continues else (), form)

    def _settings(self, options: Options, names: frozenset[str]) -> Settings:
        if unknown := options.keys() - names:
            known = ", ".join(sorted(names))
            raise SashError(f"there is no option {min(unknown)}; the options are {known}")
        settings = resolve(options, self.defaults, self.spec.vocabulary)
        if settings.stop:
            self.tokenizer("a stop string")
        return settings
