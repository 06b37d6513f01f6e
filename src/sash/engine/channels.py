"""Which of a reply's tokens are reasoning, content or tool calls.

Markers are token sequences, so a model that merely spells one out changes nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from sash.engine.tokenizer import Tokenizer

Channel = Literal["content", "reasoning", "calls"]
Marker = tuple[int, ...]


@dataclass(frozen=True)
class Dialect:
    """The markers of a chat model's replies. An empty one is not in use."""

    reasoning: Marker = ()
    reasoning_end: Marker = ()
    content: Marker = ()  # for a model that must announce its content too
    preamble: Marker = ()  # content that comes before calls


# The first is gpt-oss's format, Harmony; then Gemma 4's, and that of Qwen3, OLMo 3 and EXAONE 4.
HARMONY = (
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
    "<|channel|>commentary<|message|>",
)
_SPELLINGS = (HARMONY, ("<|channel>thought", "<channel|>"), ("<think>", "</think>"))


def read_dialect(tokenizer: Tokenizer) -> Dialect:
    for spellings in _SPELLINGS:
        markers = [tuple(tokenizer.encode_piece(spelling)) for spelling in spellings]
        if all(
            m[0] in tokenizer.added and tokenizer.mentions(tokenizer.added[m[0]]) for m in markers
        ):
            return Dialect(*markers)
    return Dialect()


class Channels:
    """Follows one reply. `calls` is the marker that opens tool calls, which last to its end.

    If that is `plain` text, which content may well hold, it counts only before any content.
    """

    def __init__(
        self, dialect: Dialect, calls: Marker, start: Channel, plain: bool = False
    ) -> None:
        self._plain = plain
        self.current = start
        self._held: Marker = ()
        self._calls, self._reasoning_end = calls, dialect.reasoning_end
        self._markers: Mapping[Channel, dict[Marker, Channel]] = {
            "reasoning": {dialect.reasoning_end: "content"},
            "content": {
                dialect.reasoning: "reasoning",
                calls: "calls",
                **dict.fromkeys(
                    (dialect.reasoning_end, dialect.content, dialect.preamble), "content"
                ),
            },
            "calls": {},
        }

    def add(self, token: int) -> list[int]:
        """The tokens that now prove to be no marker. They belong to the channel as it was."""
        markers, held, freed = self._markers[self.current], (*self._held, token), []
        while held and not any(marker[: len(held)] == held for marker in markers):
            freed.append(held[0])
            held = held[1:]
            if self._plain and self.current == "content":
                markers.pop(self._calls, None)
                self._calls = ()
        if held and held in markers:
            self.current, held = markers[held], ()
        self._held = held
        return freed

    def flush(self) -> list[int]:
        held, self._held = self._held, ()
        return list(held)

    @property
    def reasoning_closer(self) -> int | None:
        """While reasoning: the next token of its end marker, if that has begun."""
        return self._reasoning_end[len(self._held)] if self._held else None

    @property
    def call_opener(self) -> int | None:
        """The token that would open tool calls if it came next."""
        lead = self._calls[:-1]
        ready = self.current == "content" and self._held[len(self._held) - len(lead) :] == lead
        return self._calls[-1] if ready and self._calls else None
