"""A model's chat format: all that is learnt from its template, and the prompts that it builds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from sash.errors import SashError
from sash.text.prompt.builder import ChatPrompt, PromptBuilder
from sash.text.prompt.capabilities import Capabilities
from sash.text.prompt.messages import Turn, plain_data
from sash.text.prompt.probe import Probe
from sash.text.prompt.template import ChatTemplate
from sash.text.prompt.tool_fitting import DESCRIBED_CALLS
from sash.text.reply.learn import learn_syntax
from sash.text.reply.syntax import ReplySyntax, Tags
from sash.text.tokenizer import Tokenizer
from sash.text.tools import Tools


class _Learnt(NamedTuple):
    syntax: ReplySyntax
    capabilities: Capabilities
    builder: PromptBuilder


class ChatFormat:
    """Nothing is compiled or probed until it is needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template, self._learnt = cache(self._compile), cache(self._learn)

    def prompt(
        self,
        turns: Sequence[Turn],
        tools: Tools | None = None,
        switches: Mapping[str, Any] | None = None,
        most: int | None = None,
        continues: bool = False,
        finish: Callable[[str], str] = str,
    ) -> tuple[ChatPrompt, ReplySyntax]:
        """The prompt, and the syntax of the reply to it. `switches` are template variables.

        If it `continues`, it ends inside the final message, and opens no new one. `finish` may
        rewrite its text before it is tokenized.
        """
        tools = tools or Tools()
        syntax, can, builder = self._learnt(bool(tools.listed))
        listed = tools.listed
        if can.describes_tools and not tools.callable:  # so none need be shown
            listed, (syntax, can, builder) = [], self._learnt(False)
        given = {key: value for key, value in (switches or {}).items() if value is not None}
        variables = plain_data(given, "an option")
        return builder.build(turns, listed, variables, most, continues, finish), syntax

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """With which the template ends the model's turn. A broken one must not stop `generate`."""
        tokens: set[int] = set()
        for with_tools in (False, True):
            with suppress(SashError):
                tokens |= self._learnt(with_tools).syntax.end_tokens
        return frozenset(tokens)

    def _learn(self, with_tools: bool) -> _Learnt:
        tokenizer, templates = self._tokenizer, self._tokenizer.templates
        name = "tool_use" if with_tools and "tool_use" in templates else "default"
        if name not in templates:
            raise SashError(
                f"this model's chat templates have no default; give one of {', '.join(templates)} "
                "as chat_template"
                if templates
                else "this model has no chat template; give one as chat_template "
                "(--chat-template), or use generate to continue plain text"
            )
        probe = Probe(self._template(name), with_tools)
        syntax = learn_syntax(probe, tokenizer)
        tags = syntax.reasoning and Tags(*map(tokenizer.expand_symbols, syntax.reasoning))
        can = Capabilities(probe, tags)
        if with_tools and not (syntax.calls or (syntax.harmony and can.calls)):
            probe = Probe(probe.template, with_tools=False)
            syntax = replace(learn_syntax(probe, tokenizer), calls=DESCRIBED_CALLS, harmony=False)
            can = Capabilities(probe, tags, describes_tools=True)
        return _Learnt(syntax, can, PromptBuilder(tokenizer, probe, can))

    def _compile(self, name: str) -> ChatTemplate:
        return ChatTemplate(self._tokenizer.templates[name], self._tokenizer.named_tokens)
