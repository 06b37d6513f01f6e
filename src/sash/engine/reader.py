"""From a request's tokens to its text and its output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sash.engine.calls import ToolCall
from sash.engine.form import Form
from sash.engine.request import Request
from sash.engine.runner import Runner
from sash.engine.text import Detokenizer, StopScanner
from sash.engine.tokenizer import Tokenizer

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
        form: Form,
    ) -> None:
        self.request = request
        self.done = False
        self.offsets: list[int] = []  # for each token read, where it starts in the content
        self.reasoning: list[str] = []
        self.tool_calls: list[ToolCall] = []
        self._tokenizer, self._syntax, self._channels = tokenizer, form.syntax, form.channels()
        self._detokenizer = tokenizer and Detokenizer(tokenizer, context)
        self._scanner = StopScanner(stop)
        self._pieces: list[str] = []
        self._call_tokens: list[int] = []
        self._length = 0
        self._after_marker = form.start != "content"

    def read(self) -> str:
        """The content that has come since the last call. Raises the request's error, after it."""
        request, known, finished = self.request, len(self._pieces), self.request.finished
        while not self.done and len(self._pieces) < len(request.drawn):
            token = request.tokens[request.prompt_length + len(self._pieces)]
            ended = token in request.end_tokens
            last = ended or len(self._pieces) + 1 == request.max_tokens
            self.offsets.append(self._length)
            content = self._sort(None if ended else token, last)
            self._length += len(content)
            self._pieces.append(self._scanner.add(content, last))
            self.done = last or self._scanner.stopped
        if finished and request.error and len(self._pieces) == known:
            raise request.error
        self.done |= finished and not request.max_tokens
        return "".join(self._pieces[known:])

    def _sort(self, token: int | None, last: bool) -> str:
        """Gives the token's content, and keeps what belongs to the other channels."""
        if not (self._tokenizer and self._detokenizer):
            return ""
        channels, channel = self._channels, self._channels.current
        tokens = [] if token is None else channels.add(token)
        if last:
            tokens += channels.flush()
        if channel == "calls":
            self._call_tokens += tokens
            if last and self._syntax:
                self.tool_calls = self._syntax.parse(self._tokenizer.spell(self._call_tokens))
            return ""
        text = "".join(map(self._detokenizer.add, tokens))
        if self._after_marker:  # the line breaks there are part of the marker
            text = text.lstrip("\n")
            self._after_marker = not text
        if last or channels.current != channel:
            text += self._detokenizer.flush()
            self._detokenizer, self._after_marker = Detokenizer(self._tokenizer, ()), True
        if channel == "content":
            return text
        self.reasoning.append(text)
        return ""

    @property
    def finish_reason(self) -> FinishReason:
        request, count = self.request, len(self._pieces)
        ended = count and request.tokens[request.prompt_length + count - 1] in request.end_tokens
        if not (ended or self._scanner.stopped):
            return "length"
        return "tool_calls" if self.tool_calls else "stop"

    def output(self, runner: Runner) -> Output:
        request, count = self.request, len(self._pieces)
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
            text="".join(self._pieces),
            tokens=request.tokens[request.prompt_length :][:count].tolist(),
            logprobs=[odds.logprob for odds in request.drawn[:count]],
            finish_reason=self.finish_reason,
            stats=stats,
            top_logprobs=[odds.top for odds in request.drawn[:count] if odds.top],
            reasoning="".join(self.reasoning),
            tool_calls=self.tool_calls,
        )
