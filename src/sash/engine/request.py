"""What goes into the engine, and what comes out. Both may cross to another process."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NewType

from sash.cache.prefix import page_keys
from sash.engine.params import SamplingParams
from sash.model.logprobs import TokenLogprob
from sash.model.vision.image import Image
from sash.text.output_format import OutputFormat
from sash.text.reply.output import Delta, joined

FinishReason = Literal["stop", "length", "tool_calls"]


def new_request_id() -> str:
    return secrets.token_hex(12)


@dataclass(frozen=True)
class Request:
    """It may score its prompt, continue it, or do both. `InputProcessor` makes it."""

    prompt: Sequence[int]
    params: SamplingParams
    max_tokens: int  # a default is lowered to the room there is; an explicit one is refused
    end_tokens: frozenset[int] = frozenset()
    output_format: OutputFormat = field(default_factory=OutputFormat)
    continues_prompt: bool = True  # as a text does, so that its first token may bring a space
    scores_prompt: bool = False
    prediction: Sequence[int] = ()  # what the caller expects the reply to be, for drafting
    salt: str = ""  # only requests with the same one share cached prefixes
    images: Sequence[Image] = ()  # in the prompt's order
    id: str = field(default_factory=new_request_id)

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt)

    @property
    def blocks(self) -> list[range]:
        return [image.block for image in self.images]

    def page_keys(self, tokens: Sequence[int], start: int = 0) -> list[bytes]:
        """The prefix cache's keys for its `tokens` from the position `start` on."""
        return page_keys(tokens, ((i.block.start - start, i.digest) for i in self.images))


ValidRequest = NewType("ValidRequest", Request)  # as `Engine.validated` returns it


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    reused_tokens: int  # how many fewer went through the model than with nothing cached
    kv_bytes: int  # the most that this request held at once
    full_kv_bytes: int  # what it would have held with no window
    prefill_seconds: float  # until the first token was chosen, with any wait for room
    decode_seconds: float  # of the steps for the other tokens
    kernel: str
    lossy: tuple[str, ...]  # the options in force that change the model's results
    drafted_tokens: int = 0  # guesses that a step verified
    accepted_tokens: int = 0  # those that were right, and so needed no step of their own
    reasoning_tokens: int = 0  # of the new ones, those that added to the reasoning


@dataclass(slots=True)
class Update:
    """What one step added to one request. Its last has an error, or a reason and stats."""

    request_id: str
    prefilled: tuple[int, int] | None = None  # prompt rows computed so far, and in all
    prompt_logprobs: Sequence[TokenLogprob] = ()  # from the second token on
    tokens: Sequence[TokenLogprob] = ()  # any number of them
    text_offsets: Sequence[int] = ()  # where each of those starts in the reply's content
    deltas: Sequence[Delta] = ()  # their reasoning, content and calls, in the order written
    vectors: Sequence[bytes] = ()  # an encoder's, in float32, for the request's next texts
    finish_reason: FinishReason | None = None
    stop_string: str | None = None  # the one that ended the reply
    stats: Stats | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


def merge_updates(updates: Sequence[Update]) -> Update:
    """One request's updates, as if one step had added all their tokens and text."""
    return Update(
        updates[-1].request_id,
        tokens=[drawn for update in updates for drawn in update.tokens],
        deltas=joined(delta for update in updates for delta in update.deltas),
        finish_reason=updates[-1].finish_reason,
        stop_string=updates[-1].stop_string,
        stats=updates[-1].stats,
    )


class EngineStats(NamedTuple):
    running: int
    waiting: int
    used_bytes: int
    cached_bytes: int  # in the prefix cache: with nothing running, all that is used
    budget_bytes: int
    context_length: int | None
    lossy: tuple[str, ...] = ()
