"""Holds a reply to a grammar, which llguidance turns into a mask for each token."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from sash.engine.channels import Channels, Marker
from sash.errors import SashError

if TYPE_CHECKING:  # imported on use, so that an engine starts without it
    from llguidance import LLMatcher, LLTokenizer

MAX_SCHEMA_BYTES = 256 << 10

# Given free whitespace, a model can go on writing it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def schema_text(schema: Mapping[str, Any], strict: bool) -> str:
    """For Lark's %json. If it is not `strict`, keywords that cannot be enforced are passed over."""
    options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    try:
        return json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise SashError(f"a schema must be a JSON object: {error}") from error


def read_vocabulary(backend: Any, size: int, ends: frozenset[int]) -> LLTokenizer:
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(
            backend.to_str(), max(size, backend.get_vocab_size()), sorted(ends) or None
        )
    except ValueError as error:
        raise SashError(f"llguidance cannot read this model's tokenizer: {error}") from error


def compile_grammar(vocabulary: LLTokenizer, lark: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    if len(lark) > MAX_SCHEMA_BYTES:
        raise SashError(f"the schemas take {len(lark):,} bytes; the limit is {MAX_SCHEMA_BYTES:,}")
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # some faults show only now
    _check(matcher)
    return matcher


@dataclass(frozen=True)
class Rules:
    """What a reply's channels may hold.

    Without a grammar, content is free and calls never open. With `openers`, the reply must begin
    with one of these markers, after any reasoning; the empty one is for content that needs none.
    """

    content: LLMatcher | None = None
    calls: LLMatcher | None = None
    openers: frozenset[Marker] = frozenset()
    ends: frozenset[int] = frozenset()
    line_breaks: frozenset[int] = frozenset()  # tokens that may follow reasoning


class Constraint:
    """Follows one reply: through its markers by their token ids, and then by a grammar."""

    def __init__(self, rules: Rules, channels: Channels) -> None:
        self._rules, self._channels, self._openers = rules, channels, rules.openers
        self._content = rules.content and rules.content.deep_copy()
        self._matcher: LLMatcher | None = None
        self._opening: Marker = ()
        self._line_breaks_left = 0

    def masked(self, logits: Tensor) -> Tensor:
        count, depth = len(logits), len(self._opening)
        allowed = numpy.ones(count, bool)
        if self._matcher:
            allowed = _mask(self._matcher, count)
        elif self._channels.current == "reasoning":
            allowed[list(self._rules.ends)] = not self._openers
            if self._openers and (closer := self._channels.reasoning_closer) is not None:
                allowed = numpy.arange(count) == closer
        elif self._openers:
            unmarked = self._content if () in self._openers and not depth else None
            allowed = _mask(unmarked, count) if unmarked else ~allowed
            allowed[[marker[depth] for marker in self._begun() if marker]] = True
            if self._line_breaks_left:
                allowed[list(self._rules.line_breaks)] = True
        elif not self._rules.calls and (opener := self._channels.call_opener) is not None:
            allowed[opener] = False
        else:
            return logits
        return torch.where(torch.from_numpy(allowed).to(logits.device), logits, -torch.inf)

    def add(self, token: int) -> None:
        if self._matcher:
            if not self._matcher.is_stopped():
                self._matcher.consume_token(token)
            return _check(self._matcher)
        reasoned = self._channels.current == "reasoning"
        self._channels.add(token)
        if self._channels.current == "calls" and self._rules.calls:
            self._matcher = self._rules.calls.deep_copy()
        elif reasoned:
            self._line_breaks_left = 2
        elif self._line_breaks_left and token in self._rules.line_breaks:
            self._line_breaks_left -= 1
        elif self._openers:
            self._open_with(token)
        return None

    def _open_with(self, token: int) -> None:
        self._opening, self._line_breaks_left = (*self._opening, token), 0
        if self._channels.current == "reasoning":
            self._openers, self._opening = self._openers - {self._opening}, ()
        elif self._opening in self._openers:
            self._openers, self._matcher = frozenset(), self._content
        elif not self._begun():
            self._matcher = self._content
            self.add(token)

    def _begun(self) -> list[Marker]:
        return [marker for marker in self._openers if marker[: len(self._opening)] == self._opening]


def _mask(matcher: LLMatcher, count: int) -> NDArray[numpy.bool_]:
    bits = numpy.frombuffer(matcher.compute_bitmask(), numpy.uint8)
    _check(matcher)
    return numpy.unpackbits(bits, count=count, bitorder="little").view(numpy.bool_)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:300]
        raise SashError(f"the schema cannot be enforced: {cause}")
