"""Incremental detokenization."""

import codecs
from collections.abc import Sequence
from itertools import islice

from sash.text.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4  # in UTF-8, so a character also spans at most this many tokens


class Detokenizer:
    """Buffers the bytes of an incomplete UTF-8 character. Control tokens become their symbols.

    The text continues that of `context`. If the context ends inside a character, the text begins
    with the whole of that character.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), spells_special: bool = False
    ) -> None:
        self._tokenizer, self._spells_special = tokenizer, spells_special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with_text = (token for token in reversed(context) if token not in tokenizer.special)
        tail = list(islice(with_text, _MAX_CHARACTER_BYTES))
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, reversed(tail))))
        self._at_start = not tail
        self._continues = bool(context)

    def add(self, token: int) -> str:
        tokenizer = self._tokenizer
        if token in tokenizer.special:
            # A special token has no text, so a character may continue across it.
            self._at_start |= not self._continues and tokenizer.spaces_follow_control
            spelling = tokenizer.special[token] if self._spells_special else ""
            return tokenizer.symbols.get(token, spelling)
        if token in tokenizer.symbols:
            self._at_start = False
            return self.flush() + tokenizer.symbols[token]
        data = tokenizer.token_bytes(token)
        if self._at_start and data:
            self._at_start = False
            # SentencePiece prepends a space to a text, and its decoder strips it again.
            if data.startswith(b" ") and not tokenizer.backend.decode([token]).startswith(
                data.decode(errors="ignore")
            ):
                data = data[1:]
        return self._decoder.decode(data)

    @property
    def is_amid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
