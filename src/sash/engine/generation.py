"""Drives the scheduler on behalf of a caller that waits."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from sash.engine.options import Progress
from sash.engine.reader import Output, Reader
from sash.engine.request import Request
from sash.engine.scheduler import Scheduler
from sash.errors import SashError
from sash.text.reply.output import CallDelta, ReplyDelta


class Stream(Iterator[str]):
    """Yields text as it comes. Closing or dropping it frees the request's pages.

    If set, `on_reasoning` and `on_tool_call` are called with a reply's other parts as those come.
    """

    def __init__(
        self, pieces: Generator[ReplyDelta, None, None], output: Callable[[], Output | None]
    ) -> None:
        self.on_reasoning: Callable[[str], object] | None = None
        self.on_tool_call: Callable[[CallDelta], object] | None = None
        self._pieces = pieces
        self._output = output

    def __next__(self) -> str:
        for delta in self._pieces:
            if delta.reasoning and self.on_reasoning:
                self.on_reasoning(delta.reasoning)
            if self.on_tool_call:
                for call in delta.calls:
                    self.on_tool_call(call)
            if delta.content:
                return delta.content
        raise StopIteration

    def finish(self) -> Output:
        """Runs to the end, if it has not got there, and returns the whole output."""
        for _ in self:
            pass
        if (output := self._output()) is None:
            raise SashError("this stream was closed or failed before its end")
        return output

    def close(self) -> None:
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def submitted(
    scheduler: Scheduler, requests: Sequence[Request], progress: Progress | None
) -> Iterator[Callable[[], None]]:
    """Gives a call that advances the requests. However the block ends, they are cancelled."""
    reported = None

    def advance() -> None:
        nonlocal reported
        scheduler.advance()
        if progress and any(request.lease for request in requests):
            done, total = map(sum, zip(*(request.progress for request in requests), strict=True))
            if (done, total) != reported:
                reported = done, total
                progress(done, total)

    try:
        scheduler.submit(requests)
        yield advance
    finally:
        scheduler.cancel(requests)


def generate(
    scheduler: Scheduler, readers: Sequence[Reader], progress: Progress | None
) -> Generator[ReplyDelta, None, None]:
    """Yields the readers' replies as they come."""
    pending = dict(enumerate(readers))
    with submitted(scheduler, [reader.request for reader in readers], progress) as advance:
        while pending:
            advance()
            for index, reader in list(pending.items()):
                try:
                    delta = reader.read()
                except SashError as error:
                    raise (
                        SashError(f"prompt {index}: {error}") if len(readers) > 1 else error
                    ) from None
                if reader.done:
                    scheduler.cancel([pending.pop(index).request])
                yield delta
