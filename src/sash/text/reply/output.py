"""The output of a reply parser: deltas of content, reasoning and tool calls."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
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


@dataclass(slots=True)
class ReplyDelta:
    content: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)


def joined_deltas(deltas: Sequence[ReplyDelta]) -> ReplyDelta:
    return ReplyDelta(
        "".join(delta.content for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        [call for delta in deltas for call in delta.calls],
    )


def merge_call_deltas(deltas: Iterable[CallDelta]) -> list[ToolCall]:
    by_index: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        ToolCall(parts[0].id, parts[0].name, "".join(part.arguments for part in parts))
        for parts in by_index.values()
    ]


class ReplyWriter:
    """Accumulates a parser's output into a delta, until `take` is called."""

    def __init__(self) -> None:
        self._delta = ReplyDelta()
        self._written: set[Channel] = set()
        self._after_marker: set[Channel] = set()
        self.calls = self.finished_calls = 0

    def take(self) -> ReplyDelta:
        delta, self._delta = self._delta, ReplyDelta()
        return delta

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
            setattr(self._delta, channel, getattr(self._delta, channel) + text)

    def start_call(self, name: str) -> None:
        # Nine letters and digits: an id that every template accepts in a later request.
        self._delta.calls.append(CallDelta(self.calls, secrets.token_hex(5)[:9], name))
        self.calls += 1

    def write_arguments(self, text: str) -> None:
        calls = self._delta.calls
        if calls and calls[-1].index == self.calls - 1:
            calls[-1] = calls[-1]._replace(arguments=calls[-1].arguments + text)
        elif text:
            calls.append(CallDelta(self.calls - 1, arguments=text))

    def finish_call(self) -> None:
        self.finished_calls += 1
