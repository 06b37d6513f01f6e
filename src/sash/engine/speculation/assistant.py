"""Drafts with one of Gemma 4's assistants, which reads the target's pages and hidden state."""

from collections.abc import Sequence

from sash.cache.sequence import SequencePages
from sash.engine.speculation.drafter import Guess, ModelDrafter
from sash.engine.state import RequestState
from sash.model.assistant import Assistant, Prediction


class AssistantDrafter(ModelDrafter):
    def __init__(self, assistant: Assistant, state: RequestState, sequence: SequencePages) -> None:
        super().__init__()
        self._assistant, self._state, self._sequence = assistant, state, sequence
        self._length = 0  # the request's, for which these were made
        self._predictions: list[Prediction] = []

    def guess(self, draft: Sequence[int]) -> Guess | None:
        state, position = self._state, self._sequence.position
        if self._length != state.length or len(self._predictions) > len(draft):
            self._length, self._predictions = state.length, []
        # Each prediction starts from the hidden state of the one before, so it can skip no token.
        if len(draft) > len(self._predictions) + 1:
            return None
        for token in [*state.tokens(position, position + 1), *draft][len(self._predictions) :]:
            if self._predictions:
                hidden = self._predictions[-1].hidden
            else:
                hidden = self._assistant.first_hidden(state.hidden)
            self._predictions.append(
                self._assistant.predict(token, hidden, position, self._sequence.tables)
            )
        return self._rated(self._predictions[-1].token, self._predictions[-1].probability)
