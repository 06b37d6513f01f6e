"""Text and conversations to token ids."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

from sash.errors import SashError
from sash.model.source import Source

Message = Mapping[str, Any]

_QUICK = 100_000  # characters, which take less time to encode than to rule out
_PRIVATE_USE = range(0x10FFFD, 0xFFFFF, -1)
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
        self._template = str(loaded.chat_template or "")
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {number: token.content for number, token in added.items()}
        self.special = {number: token.content for number, token in added.items() if token.special}
        # Some templates build turns from tokens that are not called special, as <tool_response>.
        self._control = self.special | {
            number: text
            for number, text in self.added.items()
            if re.fullmatch(r"<.+>|\[.+\]", text) and self.mentions(text)
        }
        self._special_spelling = _any_of(self.special.values())
        self._control_spelling = _any_of(self._control.values())

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    def mentions(self, word: str) -> bool:
        """Whether the chat template does."""
        return word in self._template

    def encode(self, text: str, most: int | None = None) -> list[int]:
        """A text that cannot fit in `most` tokens is refused without the work."""
        return self._with_start(self._encode(text, most).ids)

    def encode_piece(self, text: str) -> list[int]:
        """As in the middle of a text: after a special token, so that no space is put before it."""
        tokens: list[int] = self._encode(self._lead + text).ids
        return tokens[bool(self._lead) :]

    def offsets(self, text: str) -> list[int]:
        """Where each token of `encode` starts in the text."""
        encoding = self._encode(text)
        added = len(self._with_start(encoding.ids)) - len(encoding)
        return [0] * added + [start for start, _ in encoding.offsets]

    def spell(self, tokens: Sequence[int]) -> str:
        """The inverse of `encode_piece`."""
        text: str = self.backend.decode([*list(self.special)[:1], *tokens], False)
        return text[len(self._lead) :]

    def split_at_added(self, text: str) -> list[str | int]:
        numbers = {spelling: number for number, spelling in self._control.items()}
        return [numbers.get(piece, piece) for piece in self._control_spelling.split(text) if piece]

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        if not self.has_chat_template:
            raise SashError("this model has no chat template; use generate to continue plain text")
        try:
            variables = {"tokenize": False, "add_generation_prompt": True, **variables}
            return str(self._loaded.apply_chat_template(messages, **variables))
        except Exception as error:  # a template is a program, and may fail in any way
            raise SashError(f"the chat template refused the messages: {error}") from error

    def encode_chat(
        self,
        messages: Sequence[Message],
        most: int | None = None,
        tools: Sequence[Message] | None = None,
        switches: Mapping[str, object] | None = None,
    ) -> list[int]:
        """Only the template makes control tokens. Their spellings in what it is given stay text."""
        turns = [self._turn(index, message) for index, message in enumerate(messages)]
        switches = {key: value for key, value in (switches or {}).items() if value is not None}
        for key in switches:
            if not self.mentions(key):
                raise SashError(f"this model's chat template has no {key}")
        # A character that nothing given uses marks each spelling on its way through the template.
        used = set(self.render(turns, tools=tools, **switches))
        if not (mark := next((chr(code) for code in _PRIVATE_USE if chr(code) not in used), "")):
            raise SashError("the messages hold every private-use character, and one must be free")

        def marked(value: Any, spelling: re.Pattern[str] = self._control_spelling) -> Any:
            if isinstance(value, str):
                # Inside it, so that a template which escapes the mark breaks the spelling too.
                return spelling.sub(lambda found: found[0][0] + mark + found[0][1:], value)
            if isinstance(value, Mapping):
                return {marked(key, spelling): marked(own, spelling) for key, own in value.items()}
            if isinstance(value, list | tuple):
                return [marked(own, spelling) for own in value]
            return value

        # The model's own turns may hold its <think>, which the template looks for.
        turns = [
            marked(turn, self._special_spelling) if turn["role"] == "assistant" else marked(turn)
            for turn in turns
        ]
        parts = self.render(turns, tools=marked(tools), **marked(switches)).split(mark)
        marks, text = set(accumulate(map(len, parts[:-1]))), "".join(parts)
        encoding = self._encode(text, most)
        if not marks:
            return self._with_start(encoding.ids)
        tokens = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._control and not marks.isdisjoint(range(start, stop)):
                tokens += [t for letter in text[start:stop] for t in self._letter_tokens(letter)]
            else:
                tokens.append(token)
        return self._with_start(tokens)

    def _turn(self, index: int, message: object) -> dict[str, Any]:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise SashError(f"message {index} must be a mapping whose role and content are strings")
        turn = {**message, "content": _text_of(index, message)}
        if turn["role"] == "developer" and not self.mentions("developer"):
            turn["role"] = "system"
        if turn.get("tool_calls") and not self.mentions("tool_calls"):
            raise SashError(f"message {index} has tool calls; this model's template has no tools")
        return turn

    @cached_property
    def _lead(self) -> str:
        return next(iter(self.special.values()), "")

    @cached_property
    def _letter_tokens(self) -> Callable[[str], list[int]]:
        return cache(self.encode_piece)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def _encode(self, text: str, most: int | None = None) -> Any:
        if most and len(text) > _QUICK and len(text) > most * self._longest_token:
            raise SashError(
                f"the prompt of {len(text):,} characters is too long: "
                f"the model has {most:,} positions"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SashError(f"the text is not valid Unicode at character {error.start}") from error
        # Unlike encode, this lets other threads run meanwhile.
        return self.backend.encode_batch([text], add_special_tokens=False)[0]

    def _with_start(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[:1] == self._start else self._start + tokens


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _text_of(index: int, message: Message) -> str:
    match message.get("content"):
        case str(text):
            return text
        case None if message.get("tool_calls"):
            return ""
        case [*parts]:
            return "\n".join(_text_of_part(index, part) for part in parts)
    raise SashError(f"message {index} must be a mapping whose role and content are strings")


def _text_of_part(index: int, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise SashError(f"message {index} has a part of type {kind[:40]}; Sash reads only text")
    raise SashError(f'the parts of message {index} must be {{"type": "text", "text": ...}}')
