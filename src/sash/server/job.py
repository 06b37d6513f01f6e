"""A job: the engine requests that one HTTP request asks for. All of it can be pickled."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from sash.engine.request import EngineStats, Update
from sash.errors import PromptTooLong


class Echo(NamedTuple):
    text: str = ""
    offsets: Sequence[int] = ()  # of the prompt's tokens in that text


@dataclass(frozen=True)
class Job:
    # Each a `Request`, with choice `i` of prompt `p` at `p * n + i`; or one `EncoderRequest`.
    requests: Sequence[Any]
    stream: bool
    affinity: str  # jobs that may share a prefix have the same, and so go to one replica
    n: int = 1
    images: int = 0  # in its prompt
    echoes: Sequence[Echo] = ()  # by prompt
    logprobs: bool = False
    stream_usage: bool = False
    repeated: Mapping[str, Any] = field(default_factory=dict)  # fields that the response repeats
    left_out: str = ""  # for the log: a hosted tool that was offered, in Sash's own word for it
    overlong: PromptTooLong | None = None  # in place of requests, for the reply to report


class Backend(Protocol):
    def run(self, job: Job) -> AsyncGenerator[list[Update], None]:
        """Yields an empty list once the job is accepted, and then what each step adds.

        Raises SashError or ApiError. Closing the generator aborts the job.
        """

    async def stats(self) -> dict[str, EngineStats]:
        """By replica."""

    async def healthy(self) -> bool: ...
