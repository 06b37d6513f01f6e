"""One request from its prompt to its output."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, Self

from sash.engine.options import Settings
from sash.engine.runner import Runner
from sash.engine.sampler import Sampler
from sash.engine.text import Detokenizer, StopScanner
from sash.errors import SashError


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    reused_tokens: int
    kv_bytes: int  # the most that this request held at once
    full_kv_bytes: int  # what it would have held with no window
    prefill_seconds: float  # until the first token was chosen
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

    def __init__(self, pieces: Generator[str, None, Output]) -> None:
        self._pieces = pieces
        self._output: Output | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._output = self._output or end.value
            raise StopIteration from None

    def finish(self) -> Output:
        """Runs to the end, if it has not got there, and returns the whole output."""
        for _ in self:
            pass
        if self._output is None:
            raise SashError("this stream was closed or failed before its end")
        return self._output

    def close(self) -> None:
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def generate(
    runner: Runner,
    prompt: Sequence[int],
    max_tokens: int,
    settings: Settings,
    detokenizer: Detokenizer | None,
) -> Generator[str, None, Output]:
    sampler = Sampler(runner.decoder.kernels, settings, prompt)
    scanner = StopScanner(settings.stop)
    tokens: list[int] = []
    logprobs: list[float] = []
    pieces: list[str] = []
    prefill_seconds = decode_seconds = 0.0

    started = perf_counter()
    with runner.open(len(prompt), len(prompt) - 1, len(prompt) + max_tokens - 1) as run:
        (row,) = run.prefill(prompt, settings.progress)
        while True:
            logits, (log_sum_exp,) = runner.logits(row)
            logits = logits[0]
            token = sampler.choose(logits)
            tokens.append(token)
            logprobs.append(logits[token].item() - log_sum_exp)
            ended = token in settings.end_tokens
            last = ended or len(tokens) == max_tokens
            piece = ""
            if detokenizer:
                piece = "" if ended else detokenizer.add(token)
                piece = scanner.add(piece + detokenizer.flush() if last else piece, last)
                pieces.append(piece)
            if len(tokens) == 1:
                prefill_seconds = perf_counter() - started
            else:
                decode_seconds += perf_counter() - started
            if last or scanner.stopped:
                break
            if piece:
                yield piece
            started = perf_counter()
            row = run.decode(token)
    if piece:
        yield piece

    stats = Stats(
        prompt_tokens=len(prompt),
        reused_tokens=0,
        kv_bytes=run.lease.peak_bytes,
        full_kv_bytes=runner.cache.full_attention_bytes(run.position),
        prefill_seconds=prefill_seconds,
        decode_seconds=decode_seconds,
        kernel=runner.decoder.kernels.name,
    )
    reason: Literal["stop", "length"] = "stop" if ended or scanner.stopped else "length"
    return Output("".join(pieces), tokens, logprobs, reason, stats)
