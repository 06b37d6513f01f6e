"""A finished reply, as `LLM` returns it."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO

from sash.engine.request import FinishReason, Stats, Update, merge_updates
from sash.files.spool import Spool
from sash.text.reply.output import ToolCall, calls_of, text_of

_BATCH = 1024  # updates that are packed together


@dataclass(frozen=True)
class Output:
    text: str
    tokens: list[int]  # with the one that ended the text, if any did
    logprobs: list[float]  # of each token, before any penalty, temperature or filter
    finish_reason: FinishReason
    stats: Stats
    top_logprobs: list[list[tuple[int, float]]]  # for each token, if they were asked for
    reasoning: str
    tool_calls: list[ToolCall]


class Transcript:
    """Gathers one request's updates. The older ones are packed away, so a stream may be endless."""

    def __init__(self) -> None:
        self._recent: list[Update] = []
        self._older: Spool | None = None

    def add(self, update: Update) -> None:
        if len(self._recent) == _BATCH:
            self._older = self._older or Spool()
            self._older.write(pickle.dumps(merge_updates(self._recent)))
            self._recent = []
        self._recent.append(update)

    def output(self) -> Output | None:
        """None unless the request has finished."""
        whole = merge_updates([*self._unpacked(), *self._recent]) if self._recent else None
        if not (whole and whole.finish_reason and whole.stats):
            return None
        return Output(
            text=text_of(whole.deltas, "content"),
            tokens=[drawn.token for drawn in whole.tokens],
            logprobs=[drawn.logprob for drawn in whole.tokens],
            finish_reason=whole.finish_reason,
            stats=whole.stats,
            top_logprobs=[list(drawn.top) for drawn in whole.tokens if drawn.top],
            reasoning=text_of(whole.deltas, "reasoning"),
            tool_calls=calls_of(whole.deltas),
        )

    def _unpacked(self) -> Iterator[Update]:
        if self._older:
            packed = BytesIO(self._older.read(0, self._older.size))
            while packed.tell() < self._older.size:
                yield pickle.load(packed)
