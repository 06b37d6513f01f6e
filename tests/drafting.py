"""A drafter that knows the reply, and is wrong where it is told to be."""

from dataclasses import replace

from sash.engine.speculation.drafter import Drafter, Guess, HitRate
from sash.engine.speculation.planner import Plan


class Scripted(Drafter):
    def __init__(self, state, reply, is_wrong=lambda _: False, chance=1, learns=False):
        self._state, self._reply, self._is_wrong = state, reply, is_wrong
        self._chance, self._learnt = chance, HitRate(0.9) if learns else None

    def guess(self, draft):
        if (index := self._state.new_tokens + len(draft)) >= len(self._reply):
            return None
        token = abs(self._reply[index] - self._is_wrong(index))
        return Guess(token, self._learnt or HitRate(self._chance))


def script(
    llm,
    replies,
    is_wrong=lambda _: False,
):
    """`replies` has the tokens for each prompt, as a tuple. Their drafts are always verified."""
    llm.engine.speculator.head = None
    llm.engine.speculator.sources = [
        lambda state, _: Scripted(state, replies.get(tuple(state.request.prompt), ()), is_wrong)
    ]


def always_ask_models(monkeypatch):
    """A tiny draft is no faster than its tiny target, so it would never be thought to pay."""
    monkeypatch.setattr(Plan, "_ask_model", lambda _, model, r, *__: model.guess(r.draft))
    monkeypatch.setattr("sash.engine.speculation.costs.StepCosts.record", lambda *_: None)


def same(output, expected):
    """In all but their stats."""
    return replace(output, stats=None) == replace(expected, stats=None)


def with_every_ending(llm, plain, prompt, options):
    """Ends the reply at each token in each way. Checks `llm`'s stream, and yields its output."""
    whole = plain.generate(prompt, **options)
    for end in range(1, 25):
        for ending in (
            {"max_tokens": end},
            {"stop": whole.text[end : end + 3]},
            {"stop_token_ids": [whole.tokens[end]]},
        ):
            expected = plain.generate(prompt, **options | ending)
            stream = llm.stream(prompt, **options | ending)
            assert "".join(stream) == expected.text
            assert same(stream.finish(), expected)
            yield stream.finish()
