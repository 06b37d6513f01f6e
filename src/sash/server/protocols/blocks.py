"""A reply as a list of blocks, each of reasoning, text or one call, as two protocols give it."""

from abc import abstractmethod
from dataclasses import dataclass, field
from io import StringIO
from typing import Any, Literal

from sash.engine.request import Update
from sash.server.reply import Reply
from sash.text.reply.output import CallDelta, Channel, joined

Kind = Channel | Literal["call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    written: StringIO = field(default_factory=StringIO)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return self.written.getvalue()


class BlocksReply(Reply):
    """For a job of one request. Only the last block is open."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks: list[Block] = []
        self._last = Update("")

    def _add(self, index: int, update: Update) -> str:
        events = []
        for delta in joined(update.deltas):
            if isinstance(delta, CallDelta):
                if delta.id:
                    events += [self._close(), self._open("call", delta.id, delta.name)]
                events.append(self._write(delta.arguments))
            else:
                if not self._blocks or self._blocks[-1].kind != delta.channel:
                    events += [self._close(), self._open(delta.channel)]
                events.append(self._write(delta.text))
        self._last = update
        return "".join(events)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> str:
        block = Block(len(self._blocks), kind, call_id, name)
        self._blocks.append(block)
        return self._started(block) if self._job.stream else ""

    def _write(self, text: str) -> str:
        if not text:
            return ""
        self._blocks[-1].written.write(text)
        return self._grew(self._blocks[-1], text) if self._job.stream else ""

    def _close(self) -> str:
        return self._ended(self._blocks[-1]) if self._blocks and self._job.stream else ""

    @abstractmethod
    def _started(self, block: Block) -> str: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def _ended(self, block: Block) -> str: ...
