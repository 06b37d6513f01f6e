"""Text to token ids, and a token's bytes.

A control token is one that gives a conversation its structure: a special token, or an added token
such as `<think>` that the chat template writes. In a reply's text, a control token stands as one
character, its symbol. Symbols are lone surrogates, which no decoded text contains, so a regular
expression can tell the token `<think>` from the same letters spelt in ordinary tokens.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

from sash.errors import PromptTooLong, SashError

_SYMBOLS = range(0xD800, 0xE000)
SYMBOL_RANGE = "\ud800-\udfff"  # for a character class

_TAG = re.compile(r"<.+>|\[.+\]")
# Files disagree on whether a template's markers are special. These always are, since unlike a tag
# such as <think> they are no part of any markup that a reply might be written in.
_MARKER = re.compile(r"<.*\|.*>|\[.+\]")

# Nearly all text has fewer characters a token. Encoding one that may not fit starts with a count,
# a slice at a time, which stops at the limit. A cut between slices may add a few tokens.
_CHARACTERS_PER_TOKEN, _SLICE, _TOKENS_PER_CUT = 6, 1 << 15, 16

# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    """`named_tokens` are spellings by role, as `eos_token`; `templates` are Jinja, by name."""

    def __init__(
        self, backend: Any, named_tokens: Mapping[str, Any], templates: Mapping[str, str]
    ) -> None:
        self.backend, self.named_tokens, self.templates = backend, named_tokens, templates
        backend.no_truncation()
        backend.no_padding()
        start, self.end_token = (
            backend.token_to_id(named_tokens[role]) if role in named_tokens else None
            for role in ("bos_token", "eos_token")
        )
        self._start: list[int] = [token for token in backend.encode("a").ids[:1] if token == start]

        added, sources = backend.get_added_tokens_decoder(), "\n".join(templates.values())
        # One character cannot be spelt in other tokens, so it must stay text.
        added = {token: info for token, info in added.items() if len(info.content) > 1}
        in_templates = {
            token: info.content
            for token, info in added.items()
            if (info.special or _TAG.fullmatch(info.content)) and info.content in sources
        }
        self.special: dict[int, str] = {
            token: info.content
            for token, info in added.items()
            if info.special or (token in in_templates and _MARKER.fullmatch(info.content))
        }
        self.control: dict[int, str] = in_templates | self.special
        # Should the symbols run out, they do so among reserved tokens that nothing looks for.
        self.symbols = dict(zip(self.control, map(chr, _SYMBOLS), strict=False))
        self.token_of_symbol = {symbol: token for token, symbol in self.symbols.items()}
        self._symbol_of_spelling = {self.control[t]: symbol for t, symbol in self.symbols.items()}
        self._spellings = {ord(symbol): self.control[t] for t, symbol in self.symbols.items()}
        self._shown = self._spellings | {
            ord(symbol): "" for token, symbol in self.symbols.items() if token in self.special
        }
        self.token_bytes = cache(self.read_token_bytes)

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[Any, ...]]:
        return Tokenizer, (self.backend, self.named_tokens, self.templates)

    def encode(self, text: str, most: int | None = None, with_start: bool = True) -> list[int]:
        """With the start token exactly once. A text that cannot fit `most` is refused at once."""
        tokens: list[int] = self._encode(text, most).ids
        return self._with_start(tokens) if with_start else tokens

    def encode_at_least(self, text: str, count: int) -> list[int]:
        """With no start token. It stops somewhere well past `count`, if the text has more."""
        size = _SLICE
        while len(tokens := self._encode(text[:size]).ids) < 2 * count + 64 and size < len(text):
            size *= 4
        return list(tokens)

    def encode_piece(self, text: str) -> list[int]:
        """As in the middle of a text, so that no space is put before it."""
        tokens = self._after_control(text)
        if tokens and self._added_space(text[0]):
            tokens[:1] = self._without_space(tokens[0])
        return tokens

    def encode_escaped(self, text: str, escaped: Collection[int], most: int | None) -> list[int]:
        """Adds no start token. A control token over an `escaped` index is spelt out instead."""
        encoding = self._encode(text, most)
        if not escaped:
            return list(encoding.ids)
        tokens, spelt_until = [], None
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.control and any(index in escaped for index in range(start, stop)):
                tokens += [t for letter in text[start:stop] for t in self._letter_tokens(letter)]
                spelt_until = stop
            elif (
                start == spelt_until
                and token not in self.control
                and self._added_space(text[start])
            ):
                tokens += self._without_space(token)
                spelt_until = None
            else:
                tokens.append(token)
        return tokens

    def offsets(self, text: str) -> list[int]:
        """Where each token of `encode` starts in the text."""
        encoding = self._encode(text)
        added = len(self._with_start(encoding.ids)) - len(encoding)
        return [0] * added + [start for start, _ in encoding.offsets]

    def is_special(self, symbol: str) -> bool:
        return self.token_of_symbol.get(symbol) in self.special

    def with_symbols(self, text: str) -> str:
        return self._spelling.sub(lambda found: self._symbol_of_spelling[found[0]], text)

    def expand_symbols(self, text: str) -> str:
        """The inverse of `with_symbols`."""
        return text.translate(self._spellings)

    def visible_text(self, text: str) -> str:
        """As `spelt`, but special tokens have no text."""
        return text.translate(self._shown)

    def read_token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. `token_bytes` is this, with a cache."""
        if token in self.control:
            return self.control[token].encode()
        if (piece := self.backend.id_to_token(token)) is None:
            return b""  # many models have more rows than their tokenizer has tokens
        carrier, carrier_length = self._carrier
        text: str = self.backend.decode([carrier, token], False)[carrier_length:]
        if "\ufffd" in text:  # it may be part of a character
            if found := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(found[1])
            if set(piece) <= _BYTE_OF_LETTER.keys():
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()

    @cached_property
    def _spelling(self) -> re.Pattern[str]:
        return any_of(self._symbol_of_spelling)

    @cached_property
    def _carrier(self) -> tuple[int, int]:
        """A token of whole characters, and how many. Decoders trim only a text's first token."""
        texts = ((t, self.backend.decode([t], False)) for t in range(self.backend.get_vocab_size()))
        return next((token, len(text)) for token, text in texts if text and text.isascii())

    @cached_property
    def spaces_follow_control(self) -> bool:
        """Whether encoding puts a space after each control token, as older SentencePiece does."""
        return self.token_bytes(next(iter(self._after_control("a")), 0)).startswith(b" ")

    def _added_space(self, letter: str) -> bool:
        """Whether encoding made up a space between a control token and this letter."""
        return self.spaces_follow_control and (letter != " " or self._doubles_space)

    @cached_property
    def _doubles_space(self) -> bool:
        return b"".join(map(self.token_bytes, self._after_control(" a"))).startswith(b"  ")

    def _without_space(self, token: int) -> list[int]:
        if not (piece := self.backend.id_to_token(token)).startswith("▁"):
            return [token]
        return [part.id for part in self.backend.model.tokenize(piece[1:])]

    def _after_control(self, text: str) -> list[int]:
        tokens: list[int] = self._encode(self._lead + text).ids
        return tokens[bool(self._lead) :]

    @cached_property
    def _lead(self) -> str:
        return next(iter(self.special.values()), "")

    @cached_property
    def _letter_tokens(self) -> Callable[[str], list[int]]:
        def tokens_of(letter: str) -> list[int]:
            if self.spaces_follow_control:  # and so would come before each letter
                return [part.id for part in self.backend.model.tokenize(letter)]
            return self.encode_piece(letter)

        return cache(tokens_of)

    def _encode(self, text: str, most: int | None = None) -> Any:
        check_unicode(text, "the text")
        if most and len(text) > max(_SLICE, most * _CHARACTERS_PER_TOKEN):
            slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
            counts = accumulate(len(self._encode(part)) - _TOKENS_PER_CUT for part in slices)
            for done, count in enumerate(counts, 1):
                if count > most:
                    cause = f"there is room for {most:,} tokens"
                    message = f"the prompt of {len(text):,} characters is too long: {cause}"
                    raise PromptTooLong(
                        message, max(count, count * len(text) // (done * _SLICE)), most
                    )
        # Unlike encode, this lets other threads run meanwhile.
        return self.backend.encode_batch([text], add_special_tokens=False)[0]

    def _with_start(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[:1] == self._start else self._start + tokens


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def check_unicode(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SashError(f"{what} is not valid Unicode at character {error.start}") from error
