"""Holds a reply to a grammar, which llguidance turns into a mask for each token."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy
import torch
from torch import Tensor

from sash.engine.channels import Channels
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


class Constraint:
    """The grammar holds from the start, or once tool calls open; or they may never open."""

    def __init__(
        self, matcher: LLMatcher | None, channels: Channels, when: Literal["always", "calls"]
    ) -> None:
        self._matcher, self._channels = matcher, channels
        self._active = when == "always"

    def masked(self, logits: Tensor) -> Tensor:
        if self._matcher and self._active:
            bits = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
            _check(self._matcher)
            allowed = numpy.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
            return torch.where(torch.from_numpy(allowed).to(logits.device), logits, -torch.inf)
        if not self._matcher and (opener := self._channels.call_opener) is not None:
            logits = logits.clone()
            logits[opener] = -torch.inf
        return logits

    def add(self, token: int) -> None:
        if not self._active:
            self._channels.add(token)
            self._active = self._channels.current == "calls"
        elif self._matcher and not self._matcher.is_stopped():
            self._matcher.consume_token(token)
            _check(self._matcher)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:300]
        raise SashError(f"the schema cannot be enforced: {cause}")
