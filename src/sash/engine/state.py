"""A request inside the engine. Nothing outside `engine/` sees it."""

from array import array
from collections.abc import Sequence
from time import perf_counter

from sash.cache.prefix import PageKeys
from sash.cache.sequence import SequencePages
from sash.engine.request import Request, Update
from sash.engine.sampler import SamplingState
from sash.files.spool import Spool
from sash.kernels.paging import PAGE_SIZE
from sash.kernels.step import PENDING_TOKEN, Chunk, ImageRows
from sash.model.logprobs import TokenLogprob
from sash.model.vision.image import Image
from sash.text.stream import ReplyStream
from sash.window import chunk_stop


class RequestState:
    def __init__(
        self, request: Request, sampling: SamplingState, reply: ReplyStream | None
    ) -> None:
        self.request, self.sampling, self._reply = request, sampling, reply
        self.length = len(request.prompt)  # with the tokens drawn so far
        self.final_rows = self.length + request.max_tokens - 1  # the last token is never computed
        self.unscored = self.length - 1 if request.scores_prompt else 0
        self._drawn = Spool()  # kept in case it is preempted and must be computed again
        self._last_token = request.prompt[-1]
        self._keys: list[bytes] = []
        self.seen: ImageRows | None = None  # the last image for which `Vision` got it vectors
        # The scheduler's.
        self.ticket = 0  # its place in line
        self.started = False
        self.turn_end = 0  # the length at which it must make way for those that wait
        # For its drafters.
        self.may_draft = True
        self.hidden: object = None  # the last layer's row from which its last token was drawn
        # For its stats.
        self.added_at = perf_counter()
        self.reused_tokens = self.peak_bytes = self.drafted_tokens = self.accepted_tokens = 0
        self.reasoning_tokens, self._budget_spent = 0, False
        self.prefill_seconds = self.decode_seconds = 0.0
        self._hold_to_budget()

    @property
    def new_tokens(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def rows(self) -> int:
        """The number of positions that must be computed for its next token, or its last score."""
        return min(self.length, self.final_rows)

    def tokens(self, start: int, stop: int) -> Sequence[int]:
        if start == self.length - 1 == stop - 1:  # as in every decode step
            return (self._last_token,)
        if start == self.length == stop - 1:
            return (PENDING_TOKEN,)
        prompt = self.request.prompt
        drawn = self._drawn.read(4 * max(0, start - len(prompt)), 4 * max(0, stop - len(prompt)))
        return array("i", prompt[start:stop]) + array("i", drawn)

    def unseen_image(self, position: int) -> Image | None:
        """Its next image from that position, if it must wait for its vectors."""
        image = next(iter(self._images_from(position)), None)
        return None if image and self.seen and image.block == self.seen.block else image

    def chunk_stop(self, start: int, stop: int) -> int:
        """Where its chunk ends in place of `stop`: it cuts no image, and holds at most one."""
        if not (images := self._images_from(start)):
            return stop
        stop = min(stop, images[1].block.start) if images[1:] else stop
        return chunk_stop(start, stop, images[0].block)

    def _images_from(self, position: int) -> Sequence[Image]:
        images = self.request.images
        if not images or images[-1].block.stop <= position:  # as in every decode step
            return ()
        return [image for image in images if image.block.stop > position]

    def chunk(self, sequence: SequencePages, stop: int) -> Chunk:
        """Its rows from the sequence's position to `stop`, and what it needs of them."""
        request, start = self.request, sequence.position
        draws = stop >= self.length and request.max_tokens > 0
        targets = request.prompt[start + 1 : stop + 1] if self.unscored else ()
        tokens, top = self.tokens(start, stop), request.params.top_logprobs
        image = self.seen if self.seen and start < self.seen.block.stop <= stop else None
        cone, tables = sequence.plan.cone, sequence.tables
        return Chunk(tokens, start, cone, tables, int(draws), targets, top, image)

    @property
    def can_run_ahead(self) -> bool:
        """Whether its next step may start before this one's token is known.

        `top_logprobs` rules that out, since the next step overwrites the logits.
        """
        return self.sampling.can_draw_ahead and not self.request.params.top_logprobs

    def count_step(self, update: Update, started: float, now: float) -> None:
        """Adds a step's time to its stats."""
        if update.tokens and update.prefilled:
            self.prefill_seconds = now - self.added_at
        elif update.tokens:
            self.decode_seconds += now - started

    def page_keys(self) -> PageKeys:
        """The prefix cache's key for each full page."""
        if len(self._keys) < self.rows // PAGE_SIZE:
            self._keys += self.keys_between(len(self._keys), self.rows // PAGE_SIZE)
        return self._keys

    def keys_between(self, first: int, end: int) -> list[bytes]:
        start = first * PAGE_SIZE
        return self.request.page_keys(self.tokens(start, end * PAGE_SIZE), start)

    def append(self, token: TokenLogprob, update: Update) -> None:
        """Adds the token and its text to the update, and decides whether the reply ends."""
        self._drawn.write(array("i", [token.token]).tobytes())
        self.length, self._last_token = self.length + 1, token.token
        ended = token.token in self.request.end_tokens
        at_limit = self.new_tokens == self.request.max_tokens
        update.tokens = (*update.tokens, token)
        if reply := self._reply:
            update.text_offsets = (*update.text_offsets, reply.content_length)
            may_stop = self.new_tokens > self.request.params.min_tokens
            deltas = reply.add(token.token, ended, at_limit, may_stop)
            if not self._budget_spent:  # the tokens that close it are not the model's
                self.reasoning_tokens = reply.reasoning_tokens
            update.deltas = (*update.deltas, *deltas)
            self._hold_to_budget()
            update.stop_string = reply.stop_string
            ended |= reply.stop_string is not None
        if ended:
            update.finish_reason = "tool_calls" if reply and reply.made_calls else "stop"
        elif at_limit:
            update.finish_reason = "length"

    def _hold_to_budget(self) -> None:
        budget, reply = self.request.params.thinking_token_budget, self._reply
        if (
            budget is not None
            and self.reasoning_tokens >= budget
            and reply
            and reply.can_end_reasoning
        ):
            self._budget_spent = True
            self.sampling.force(*reply.reasoning_end)
