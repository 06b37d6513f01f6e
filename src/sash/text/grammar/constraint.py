"""Holds a reply to a grammar, which llguidance turns into a mask for each token."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from sash.errors import SashError
from sash.text.grammar.replies import CALLED
from sash.text.grammar.scalars import first_line
from sash.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # imported on use, so that an engine starts without it
    from llguidance import LLMatcher, LLTokenizer

MAX_PREAMBLE_TOKENS = 512

_MOST_PARSER_ITEMS = 20_000  # at one place in the text: a few for each tool, or each optional key
_LEXER_FUEL = 2_000_000  # for one mask; free text may be watched for the heads of 1,024 tools


class _Vocabulary:
    """As llguidance wants it. Left to itself it takes any added token in angle brackets for a
    control token, and would keep Gemma's `<table>` out of every string."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(ends)
        self.special_token_ids = list({*tokenizer.control, *ends})
        # The byte FF starts llguidance's own spelling of control tokens, and is in no UTF-8 text.
        self.tokens = [
            b"" if (data := tokenizer.read_token_bytes(token)).startswith(b"\xff") else data
            for token in range(max(size, tokenizer.backend.get_vocab_size()))
        ]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_piece(text)


def read_vocabulary(tokenizer: Tokenizer, size: int, ends: Collection[int]) -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper

    if not ends:
        raise SashError("a schema or a tool needs an end token, and this model has none")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, size, ends)), eos_token=sorted(ends))


class Grammar:
    """Its text, and its matcher once that is compiled. Only the text goes to another process."""

    def __init__(self, lark: str) -> None:
        self._lark = lark
        self._matcher: LLMatcher | None = None

    def __reduce__(self) -> tuple[type[Grammar], tuple[str]]:
        return Grammar, (self._lark,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grammar) and self._lark == other._lark

    def __hash__(self) -> int:
        return hash(self._lark)

    def matcher(self, vocabulary: LLTokenizer) -> LLMatcher:
        """In its first state. Other threads run while it is compiled."""
        from llguidance import LLMatcher, LLParserLimits

        if self._matcher is None:
            limits = LLParserLimits(
                max_items_in_row=_MOST_PARSER_ITEMS,
                step_lexer_fuel=_LEXER_FUEL,
                verbose_errors=False,
            )
            matcher = LLMatcher(vocabulary, self._lark, log_level=0, limits=limits)
            matcher.compute_bitmask()  # some faults show only now
            _check(matcher)
            self._matcher = matcher
        return self._matcher


@dataclass(frozen=True)
class RequiredCall:
    """Where a preamble may precede a required call: the calls' grammar, and their first token."""

    grammar: Grammar
    opener: int


class Constraint:
    """Follows one reply.

    Banning the end token would leave a model that has said all it wants to ramble on. So the
    grammar lets a preamble end, and the end token is replaced by the start of the `required` call.
    The call also starts once the preamble has taken half of `max_tokens`, so that it has room.
    """

    def __init__(
        self,
        vocabulary: LLTokenizer,
        grammar: Grammar,
        required: RequiredCall | None,
        max_tokens: int,
    ) -> None:
        self._vocabulary, self._grammar, self._required = vocabulary, grammar, required
        self._preamble_left = min(MAX_PREAMBLE_TOKENS, max_tokens // 2)

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied only when the reply starts, so that a request that waits holds no copy."""
        return self._grammar.matcher(self._vocabulary).deep_copy()

    def __copy__(self) -> Constraint:
        twin = Constraint(self._vocabulary, self._grammar, self._required, 0)
        twin._matcher, twin._preamble_left = self._matcher.deep_copy(), self._preamble_left
        return twin

    def bitmask(self) -> bytes:
        """A bit for each token that may come next, the lowest bit first."""
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        return mask

    def forced_tokens(self) -> list[int]:
        """The usual tokens for the text that must come next. The model may spell it otherwise."""
        # On a copy, since forcing the bytes changes the matcher.
        matcher = self._matcher.deep_copy()
        return matcher.compute_ff_tokens() if matcher.compute_ff_bytes() else []

    def advance(self, token: int) -> int:
        """Takes the token that was drawn, and gives the one to write."""
        if self._required and self._matcher.get_capture(CALLED) is not None:
            self._required = None
        if (required := self._required) and self._matcher.is_accepting():
            self._preamble_left -= 1
            if token in self._vocabulary.eos_tokens or self._preamble_left < 0:
                self._matcher = required.grammar.matcher(self._vocabulary).deep_copy()
                token, self._required = required.opener, None
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
        _check(self._matcher)
        return token


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = first_line(matcher.get_error())
        if "symbols.len()" in cause:
            cause = "the schemas have more parts than the 65,000 that a grammar holds"
        raise SashError(f"the schema cannot be enforced: {cause}")
