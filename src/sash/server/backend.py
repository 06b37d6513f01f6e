"""What the HTTP side asks of an engine, and hears back. All of it can cross to another process."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from sash.engine.options import ChatOptions
from sash.engine.reader import FinishReason
from sash.text.reply.output import CallDelta


@dataclass(frozen=True)
class Job:
    """A conversation, or some prompts. Choice `i` of prompt `p` has the index `p * n + i`."""

    options: ChatOptions
    messages: Sequence[dict[str, Any]] = ()
    prompts: Sequence[str | list[int]] = ()
    n: int = 1
    logprobs: bool = False
    echo: bool = False
    salt: str = ""

    @property
    def choices(self) -> int:
        return self.n * (len(self.prompts) or 1)


class Scored(NamedTuple):
    spelling: bytes
    logprob: float | None  # None for a prompt's first token
    top: Sequence[tuple[bytes, float]]
    offset: int  # in the choice's text


class Ending(NamedTuple):
    reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    lossy: tuple[str, ...] = ()


@dataclass
class Delta:
    """What one choice has gained."""

    index: int
    text: str = ""
    reasoning: str = ""
    tokens: int = 0  # new ones, which may have no text yet
    scored: list[Scored] = field(default_factory=list)
    calls: Sequence[CallDelta] = ()
    ending: Ending | None = None


class Load(NamedTuple):
    running: int
    waiting: int
    used_bytes: int
    retained_bytes: int  # with nothing running, all that is used
    budget_bytes: int


class Unavailable(Exception):
    """The job was sound, and the server failed it."""


class Backend(Protocol):
    def run(self, job: Job) -> AsyncGenerator[list[Delta], None]:
        """Yields an empty list once the job is accepted, and then what each step adds.

        Raises SashError or Unavailable. Closing the generator cancels the job.
        """

    async def loads(self) -> dict[str, Load]:
        """By replica."""

    def healthy(self) -> bool: ...
