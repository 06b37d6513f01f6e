"""Turns a step's logits into tokens, and checks each drafted token against the one drawn."""

import math
from collections.abc import Sequence

from sash.engine.scheduler import Scheduled
from sash.errors import SashError
from sash.model.logits import Logits, SampledLogits
from sash.model.logprobs import TokenLogprob

NOT_FINITE = (
    "the model's logits are not finite: its weights are damaged, or its values "
    "overflow this dtype (float16 ends at 65,504; try bfloat16 or float32)"
)


def add_scores(entry: Scheduled, scores: Sequence[TokenLogprob]) -> None:
    """Adds a prompt chunk's progress, and any log-probabilities of its tokens, to its update."""
    state, sequence, chunk, update = entry.state, entry.sequence, entry.chunk, entry.update
    update.prefilled = chunk.stop - sequence.start, sequence.prefill_length - sequence.start
    # After a preemption, the request computes again rows whose scores it has already given.
    scores = scores[len(state.request.prompt) - 1 - state.unscored - chunk.start :]
    update.prompt_logprobs = scores
    state.unscored -= len(scores)
    if not all(math.isfinite(score.logprob) for score in scores):
        update.error = SashError(NOT_FINITE)
    elif not state.request.max_tokens and chunk.stop == state.rows:
        update.finish_reason = "length"


def overflowed(entry: Scheduled, logits: Logits) -> bool:
    """Whether a drafted row is not finite, so that the request must start again from clean pages.

    A wrong token may overflow where the right one would not, and an attention weight of zero does
    not mask its values.
    """
    totals = logits.log_sum_exp[entry.first_row : entry.first_row + entry.chunk.logit_rows]
    return not all(map(math.isfinite, totals))


def draw_tokens(logits: Logits, entries: Sequence[Scheduled], already_drawn: bool) -> None:
    """Draws a token for each request, and another for as long as its draft was right.

    A request that fails here gets the error in its update, and the others go on.
    """
    while entries:
        drawing, rows, draws = [], [], []
        for entry in entries:
            row, update = entry.first_row + len(entry.update.tokens), entry.update
            try:
                if update.error or not math.isfinite(logits.log_sum_exp[row]):
                    raise update.error or SashError(NOT_FINITE)
                if not already_drawn:
                    draws.append(entry.state.sampling.next_draw(row))
                drawing.append(entry)
                rows.append(row)
            except Exception as error:
                update.error = error
        if not drawing:
            return
        if already_drawn and isinstance(logits, SampledLogits):
            _append(logits, drawing, rows, [logits.tokens[row] for row in rows])
        else:
            _append(logits, drawing, rows, logits.sample(draws))
        entries = [entry for entry in drawing if entry.draft and _accept_drafted(entry)]


def _append(
    logits: Logits, entries: Sequence[Scheduled], rows: Sequence[int], tokens: list[int]
) -> None:
    for index, entry in enumerate(entries):
        try:
            tokens[index] = entry.state.sampling.advance(tokens[index])
        except Exception as error:
            entry.update.error = error
    logprobs = logits.logprobs(rows, tokens, [entry.chunk.top for entry in entries])
    for entry, row, logprob in zip(entries, rows, logprobs, strict=True):
        state, update = entry.state, entry.update
        try:
            if not update.error:
                state.hidden = logits.hidden(row) if state.may_draft else None
                state.append(logprob, update)
        except Exception as error:
            update.error = error


def _accept_drafted(entry: Scheduled) -> bool:
    """Counts the token just drawn if it was the drafted one. Returns whether to draw the next."""
    drawn, draft = entry.update.tokens, entry.draft
    if entry.update.error or len(drawn) > len(draft) or drawn[-1].token != draft[len(drawn) - 1]:
        return False
    entry.state.accepted_tokens += 1
    return not entry.update.is_last
