"""From a scheduled request to its text and its output."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Self

from sash.engine.options import Progress
from sash.engine.request import Request
from sash.engine.runner import Runner
from sash.engine.scheduler import Scheduler
from sash.engine.text import Detokenizer, StopScanner
from sash.errors import SashError


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    reused_tokens: int  # how many fewer went through the model than with nothing retained
    kv_bytes: int  # the most that this request held at once
    full_kv_bytes: int  # what it would have held with no window
    prefill_seconds: float  # until the first token was chosen, with any wait for room
    decode_seconds: float  # for the other tokens, without the time that the caller took
    kernel: str


@dataclass(frozen=True)
class Output:
    text: str
    tokens: list[int]  # with the one that ended the text, if any did
    logprobs: list[float]  # of each token, before any penalty, temperature or filter
    finish_reason: Literal["stop", "length"]
    stats: Stats


class Stream(Iterator[str]):
    """Yields text as it comes. Closing or dropping it frees the request's pages."""

    def __init__(
        self, pieces: Generator[str, None, None], output: Callable[[], Output | None]
    ) -> None:
        self._pieces = pieces
        self._output = output

    def __next__(self) -> str:
        return next(self._pieces)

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


class Reader:
    """Turns a request's tokens into text, in its caller's thread and at its caller's pace."""

    def __init__(
        self, request: Request, stop: Sequence[str], detokenizer: Detokenizer | None
    ) -> None:
        self.request = request
        self.done = False
        self._detokenizer = detokenizer
        self._scanner = StopScanner(stop)
        self._pieces: list[str] = []  # one for each token read

    def read(self) -> str:
        """The text that has come since the last call. Raises the request's error, after it."""
        request, known = self.request, len(self._pieces)
        failed = request.finished and request.error
        while not self.done and len(self._pieces) < len(request.logprobs):
            token = request.tokens[request.prompt_rows + len(self._pieces)]
            ended = token in request.end_tokens
            last = ended or len(self._pieces) + 1 == request.max_tokens
            piece = ""
            if self._detokenizer:
                piece = "" if ended else self._detokenizer.add(token)
                piece = self._scanner.add(
                    piece + self._detokenizer.flush() if last else piece, last
                )
            self._pieces.append(piece)
            self.done = last or self._scanner.stopped
        if failed and len(self._pieces) == known:
            raise failed
        return "".join(self._pieces[known:])

    def output(self, runner: Runner) -> Output:
        request, count = self.request, len(self._pieces)
        assert request.lease
        tokens = request.tokens[request.prompt_rows : request.prompt_rows + count].tolist()
        stats = Stats(
            prompt_tokens=request.prompt_rows,
            reused_tokens=request.reused_tokens,
            kv_bytes=request.lease.peak_bytes,
            full_kv_bytes=runner.cache.full_attention_bytes(request.prompt_rows + count - 1),
            prefill_seconds=request.seconds[0],
            decode_seconds=sum(request.seconds[1:count], 0.0),
            kernel=runner.decoder.kernels.name,
        )
        stopped = tokens[-1] in request.end_tokens or self._scanner.stopped
        reason: Literal["stop", "length"] = "stop" if stopped else "length"
        return Output("".join(self._pieces), tokens, request.logprobs[:count], reason, stats)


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
) -> Generator[str, None, None]:
    """Yields the readers' text as it comes."""
    pending = dict(enumerate(readers))
    with submitted(scheduler, [reader.request for reader in readers], progress) as advance:
        while pending:
            advance()
            for index, reader in list(pending.items()):
                try:
                    piece = reader.read()
                except SashError as error:
                    raise (
                        SashError(f"prompt {index}: {error}") if len(readers) > 1 else error
                    ) from None
                if reader.done:
                    scheduler.cancel([pending.pop(index).request])
                if piece:
                    yield piece
