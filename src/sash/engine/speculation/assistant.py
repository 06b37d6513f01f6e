"""Drafts with one of Gemma 4's assistants, which reads the target's pages and hidden state."""

from collections.abc import Sequence

from sash.cache.prefix import common_length
from sash.engine.speculation.drafter import Frontier, Guess, ModelDrafter
from sash.engine.state import RequestState
from sash.kernels.arrays import Array
from sash.model.assistant import Assistant


class AssistantDrafter(ModelDrafter):
    def __init__(self, assistant: Assistant, state: RequestState, frontier: Frontier) -> None:
        super().__init__(state, frontier)
        self._assistant, self._start = assistant, None  # the target's row that these follow from
        self._steps: list[tuple[int, Array, Array]] = []  # a token, and what was predicted from it

    def guess(self, draft: Sequence[int]) -> Guess | None:
        assistant, frontier, steps = self._assistant, self._frontier, self._steps
        length = self._state.length
        tokens = [*self._state.tokens(length - 1, length), *draft][frontier.depth :]
        kept = common_length([step[0] for step in steps], tokens)
        del steps[kept if self._start is frontier.hidden else 0 :]
        self._start = frontier.hidden
        # Each prediction starts from the hidden state of the one before, so it can skip no token.
        if len(tokens) > len(steps) + 2:
            return None
        position, tables = frontier.sequence.position + frontier.depth, frontier.sequence.tables
        for token in tokens[len(steps) :]:
            hidden = steps[-1][1] if steps else assistant.first_hidden(frontier.hidden)
            hidden, x = assistant.predict(token, hidden, position, tables)
            steps.append((token, hidden, x))
        x, hot, vocabulary = steps[-1][2], frontier.hot, assistant.spec.decoder.vocabulary
        logits = hot.logits(assistant.output, vocabulary, x) if hot else assistant.logits(x)
        return self._drawn(logits, draft, same_vocabulary=True)
