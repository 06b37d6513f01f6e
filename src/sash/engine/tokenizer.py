"""Text and conversations to token ids."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from sash.errors import SashError
from sash.model.source import Source

Message = Mapping[str, Any]

_OLD_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def load_tokenizer(source: Source) -> "Tokenizer | None":
    """None for a model that has none."""
    if not source.find("tokenizer.json") and not any([*map(source.find, _OLD_VOCABULARIES)]):
        return None
    for name in _SETTINGS:
        source.find(name)
    from transformers import AutoTokenizer  # takes a second, which token ids need not pay

    try:
        return Tokenizer(AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise SashError(f"cannot load the tokenizer of {source.name}: {error}") from error


class Tokenizer:
    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded
        self.backend = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.end_token: int | None = loaded.eos_token_id
        adds_start = self.backend.encode("a").ids[:1] == [loaded.bos_token_id]
        self._start: list[int] = [loaded.bos_token_id] if adds_start else []
        added = self.backend.get_added_tokens_decoder()
        self._special = {number: token.content for number, token in added.items() if token.special}
        spellings = sorted(self._special.values(), key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @property
    def has_chat_template(self) -> bool:
        return bool(self._loaded.chat_template)

    def encode(self, text: str) -> list[int]:
        return self._with_start(self._encode(text).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Only the template makes special tokens. Their spellings in a message stay text."""
        if not self.has_chat_template:
            raise SashError("this model has no chat template; use generate to continue plain text")
        turns = [_checked(index, message) for index, message in enumerate(messages)]
        # A character that no message uses marks each spelling on its way through the template.
        used = set("".join(turn["content"] for turn in turns))
        mark = next(chr(code) for code in range(0x10FFFD, 0, -1) if chr(code) not in used)
        for turn in turns:
            turn["content"] = self._spelling.sub(lambda found: mark + found[0], turn["content"])
        try:
            parts = self._loaded.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True
            ).split(mark)
        except (TemplateError, ValueError) as error:
            raise SashError(f"the chat template refused the messages: {error}") from error

        marked, offset = set(), 0
        for part in parts[:-1]:
            offset += len(part)
            marked.add(offset)
        text = "".join(parts)
        encoding = self._encode(text)
        tokens = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._special and not marked.isdisjoint(range(start, stop)):
                tokens += self._spell_out(text[start:stop])
            else:
                tokens.append(token)
        return self._with_start(tokens)

    def _spell_out(self, text: str) -> list[int]:
        """As ordinary tokens. After a special token, so that no space is put before the text."""
        lead = next(iter(self._special.values()))
        pieces = (self._encode(lead + piece).ids[1:] for piece in text)
        return [token for piece in pieces for token in piece]

    def _encode(self, text: str) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SashError(f"the text is not valid Unicode at character {error.start}") from error
        return self.backend.encode(text, add_special_tokens=False)

    def _with_start(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[:1] == self._start else self._start + tokens


def _checked(index: int, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not all(
        isinstance(message.get(key), str) for key in ("role", "content")
    ):
        raise SashError(f"message {index} must be a mapping whose role and content are strings")
    return dict(message)
