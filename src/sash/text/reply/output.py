"""The output of a reply parser: reasoning, content and tool calls, in the order written."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

Channel = Literal["content", "reasoning"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut short


class CallDelta(NamedTuple):
    """A streamed piece of a tool call. Only a call's first delta has the id and the name."""

    index: int  # type: ignore[assignment]  # OpenAI's name for it, in place of tuple.index
    id: str = ""
    name: str = ""
    arguments: str = ""


class TextDelta(NamedTuple):
    channel: Channel
    text: str


Delta = TextDelta | CallDelta


def joined(deltas: Iterable[Delta]) -> list[Delta]:
    """Makes one delta of each run that adds to one channel, or to one call."""
    merged: list[Delta] = []
    for _, group in groupby(deltas, lambda delta: delta[0]):
        first, text = (run := list(group))[0], "".join(str(delta[-1]) for delta in run)
        is_text = isinstance(first, TextDelta)
        merged.append(first._replace(**{"text" if is_text else "arguments": text}))  # type: ignore[arg-type]
    return merged


def text_of(deltas: Iterable[Delta], channel: Channel) -> str:
    return "".join(d.text for d in deltas if isinstance(d, TextDelta) and d.channel == channel)


def calls_of(deltas: Iterable[Delta]) -> list[ToolCall]:
    calls = (delta for delta in joined(deltas) if isinstance(delta, CallDelta))
    return [ToolCall(call.id, call.name, call.arguments) for call in calls]


class ReplyWriter:
    """Accumulates a parser's output, until `take` is called."""

    def __init__(self) -> None:
        self._deltas: list[Delta] = []
        self._written: set[Channel] = set()
        self._after_marker: set[Channel] = set()
        self.calls = self.finished_calls = 0

    def take(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return joined(deltas) if len(deltas) > 1 else deltas

    def marker(self) -> None:
        """Records that a marker, such as a reasoning tag, was parsed.

        Newlines right after it are dropped. If a channel already has text, one newline separates
        that from what follows.
        """
        self._after_marker = {"content", "reasoning"}

    def write(self, channel: Channel, text: str) -> None:
        if channel in self._after_marker and (text := text.lstrip("\n")):
            self._after_marker.remove(channel)
            text = f"\n{text}" if channel in self._written else text
        if text:
            self._written.add(channel)
            self._deltas.append(TextDelta(channel, text))

    def start_call(self, name: str) -> None:
        # Nine letters and digits: an id that every template accepts in a later request.
        self._deltas.append(CallDelta(self.calls, secrets.token_hex(5)[:9], name))
        self.calls += 1

    def write_arguments(self, text: str) -> None:
        if text:
            self._deltas.append(CallDelta(self.calls - 1, arguments=text))

    def finish_call(self) -> None:
        self.finished_calls += 1
