"""From a request's tokens to its text and its output."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import StringIO
from typing import Literal

from sash.engine.request import Request
from sash.engine.runner import Runner
from sash.text.output_format import OutputFormat
from sash.text.reply.output import CallDelta, ReplyDelta, ToolCall, joined_deltas, whole_calls
from sash.text.stream import ReplyStream
from sash.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    reused_tokens: int  # how many fewer went through the model than with nothing retained
    kv_bytes: int  # the most that this request held at once
    full_kv_bytes: int  # what it would have held with no window
    prefill_seconds: float  # until the first token was chosen, with any wait for room
    decode_seconds: float  # for the other tokens, without the time that the caller took
    kernel: str
    lossy: tuple[str, ...]  # the options in force that change the model's results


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


class Reader:
    """Works in its caller's thread and at its caller's pace.

    `context` is the prompt if the new text continues it, so that its first token may bring a space.
    """

    def __init__(
        self,
        request: Request,
        stop: Sequence[str],
        tokenizer: Tokenizer | None,
        context: Sequence[int],
        output_format: OutputFormat,
    ) -> None:
        self.request = request
        self.done = False
        self.offsets: list[int] = []  # for each token read, where it starts in the content
        self._stream = tokenizer and ReplyStream(tokenizer, output_format, stop, context)
        self._content, self._reasoning = StringIO(), StringIO()
        self._calls: list[CallDelta] = []
        self._ended = False  # by a token or a stop string, and not by the limit

    def read(self) -> ReplyDelta:
        """What has come since the last call. Raises the request's error, after that."""
        request, known, finished = self.request, len(self.offsets), self.request.finished
        deltas = []
        while not self.done and len(self.offsets) < len(request.drawn):
            token = request.tokens[request.prompt_length + len(self.offsets)]
            self.offsets.append(self._stream.content_length if self._stream else 0)
            self._ended = token in request.end_tokens
            at_limit = len(self.offsets) == request.max_tokens
            if self._stream:
                deltas.append(self._stream.add(token, self._ended, at_limit))
                self._ended |= self._stream.stopped
            self.done = self._ended or at_limit
        if finished and request.error and len(self.offsets) == known:
            raise request.error
        self.done |= finished and not request.max_tokens
        new = joined_deltas(deltas)
        self._content.write(new.content)
        self._reasoning.write(new.reasoning)
        self._calls += new.calls
        return new

    @property
    def finish_reason(self) -> FinishReason:
        if not self._ended:
            return "length"
        return "tool_calls" if self._stream and self._stream.made_calls else "stop"

    def output(self, runner: Runner) -> Output:
        request, count = self.request, len(self.offsets)
        stats = Stats(
            prompt_tokens=request.prompt_length,
            reused_tokens=request.reused_tokens,
            kv_bytes=request.peak_bytes,
            full_kv_bytes=runner.cache.full_attention_bytes(request.prompt_length + count - 1),
            prefill_seconds=request.seconds[0],
            decode_seconds=sum(request.seconds[1:count], 0.0),
            kernel=runner.decoder.kernels.name,
            lossy=runner.decoder.spec.lossy,
        )
        return Output(
            text=self._content.getvalue(),
            tokens=request.tokens[request.prompt_length :][:count].tolist(),
            logprobs=[odds.logprob for odds in request.drawn[:count]],
            finish_reason=self.finish_reason,
            stats=stats,
            top_logprobs=[odds.top for odds in request.drawn[:count] if odds.top],
            reasoning=self._reasoning.getvalue(),
            tool_calls=whole_calls(self._calls),
        )
