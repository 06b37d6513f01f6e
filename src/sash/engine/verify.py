"""Draws a step's tokens. A drafted row is sampled like any other, if the draft before it held."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sash.engine.request import Update
from sash.engine.state import RequestState
from sash.errors import SashError
from sash.model.logits import Logits

NOT_FINITE = (
    "the model's logits are not finite: its weights are damaged, or its values "
    "overflow this dtype (float16 ends at 65,504; try bfloat16 or float32)"
)


class Rows(NamedTuple):
    """One request's rows of logits: that of its last token, and then one for each drafted token."""

    state: RequestState
    update: Update
    first: int
    draft: Sequence[int]

    @property
    def next_row(self) -> int:
        return self.first + len(self.update.tokens)

    @property
    def holds(self) -> bool:
        """Whether the token just drawn is the drafted one."""
        drawn = self.update.tokens
        if self.update.error or len(drawn) > len(self.draft):
            return False
        return drawn[-1].token == self.draft[len(drawn) - 1]


def draw_tokens(logits: Logits, requests: Sequence[Rows]) -> None:
    """A request that fails here gets the error in its update, and the others go on."""
    while requests:
        _draw_one_each(logits, requests)
        accepted = [rows for rows in requests if rows.holds]
        for rows in accepted:
            rows.state.accepted_tokens += 1
        requests = [rows for rows in accepted if not rows.update.is_last]


def _draw_one_each(logits: Logits, requests: Sequence[Rows]) -> None:
    draws, drawing = [], []
    for rows in with_finite_logits(logits, requests):
        try:
            draws.append(rows.state.sampling.draw(rows.next_row))
            drawing.append(rows)
        except Exception as error:
            rows.update.error = error
    append_tokens(logits, drawing, logits.sample(draws))


def with_finite_logits(logits: Logits, requests: Sequence[Rows]) -> list[Rows]:
    """The others get an error."""
    for rows in requests:
        if not math.isfinite(logits.log_sum_exp[rows.next_row]):
            rows.update.error = SashError(NOT_FINITE)
    return [rows for rows in requests if not rows.update.error]


def append_tokens(logits: Logits, requests: Sequence[Rows], drawn: Sequence[int]) -> None:
    tokens, indices = [], [rows.next_row for rows in requests]
    for rows, token in zip(requests, drawn, strict=True):
        try:
            token = rows.state.sampling.accept(token)
        except Exception as error:
            rows.update.error = error
        tokens.append(token)
    tops = [rows.state.request.params.top_logprobs for rows in requests]
    logprobs = logits.logprobs(indices, tokens, tops) if requests else []
    for (state, update, *_), index, logprob in zip(requests, indices, logprobs, strict=True):
        try:
            if not update.error:
                state.hidden = logits.hidden(index) if state.may_draft else None
                state.append(logprob, update)
        except Exception as error:
            update.error = error
