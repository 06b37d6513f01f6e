"""What every source of guesses provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sash.cache.sequence import SequencePages
from sash.engine.sampler import SamplingState
from sash.engine.state import RequestState
from sash.kernels.arrays import Array
from sash.kernels.interface import Draw
from sash.model.hot_tokens import HotTokens
from sash.model.logits import Logits


class HitRate:
    """How often one request's guesses of one kind have lately been right."""

    def __init__(self, prior: float, memory: int = 33) -> None:
        """It remembers about so many guesses, and the prior counts for a fifth as many."""
        self.chance = self._prior = prior
        self._weight, self._fading = memory / 5, 1 / memory

    def record(self, hit: bool) -> None:
        self._weight = self._weight * (1 - self._fading) + 1
        self.chance += (hit - self.chance) / self._weight

    def fade(self) -> None:
        """Moves it toward its prior, for a step in which it was not put to the test."""
        self.chance += (self._prior - self.chance) * self._fading


class Guess(NamedTuple):
    token: int
    hit_rate: HitRate


@dataclass(slots=True)
class Frontier:
    """How far the model itself has got with a request, within the step."""

    sequence: SequencePages
    sampling: SamplingState  # after the tokens that `depth` counts
    depth: int = 0  # the draft's first tokens, which the hot part of the model's head has drawn
    hidden: Array = None  # the last layer's row from which the latest token was drawn
    hot: HotTokens | None = None


class Drafter(ABC):
    """Serves one running request, whose new tokens it reads from the request's state."""

    @abstractmethod
    def guess(self, draft: Sequence[int]) -> Guess | None:
        """The token that would follow the request's own and then `draft`.

        The draft starts with the frontier's tokens. The rest may differ from the last call's.
        """

    def close(self) -> None:  # noqa: B027 (few hold anything)
        """Releases what it holds, once the request has finished or was preempted."""


class ModelDrafter(Drafter):
    """A drafter that runs a model. That takes time, so it is asked only when it may pay."""

    # The chance that a guess is right, by the probability that the model itself gives it.
    _PRIORS = (0.25, 0.4, 0.55, 0.65, 0.75, 0.85, 0.95)

    def __init__(self, state: RequestState, frontier: Frontier) -> None:
        self._state, self._frontier = state, frontier
        self.hit_rate = HitRate(0.7)  # of all its guesses
        self._by_confidence = list(map(HitRate, self._PRIORS))

    def _drawn(self, logits: Logits, draft: Sequence[int], same_vocabulary: bool) -> Guess | None:
        """Draws with the noise that the request will have there, so that the two mostly agree."""
        draw = self._frontier.sampling.next_draw(0, len(draft) - self._frontier.depth, masked=False)
        (token,) = logits.sample([draw if same_vocabulary else Draw(0, draw.settings, draw.seed)])
        return self._rated(token, math.exp(min(logits.logprobs([0], [token], [0])[0].logprob, 0)))

    def _rated(self, token: int, probability: float) -> Guess | None:
        if not 0 <= probability <= 1:  # its logits were not finite
            return None
        band = min(int(probability * len(self._PRIORS)), len(self._PRIORS) - 1)
        return Guess(token, self._by_confidence[band])


# Gives a request its drafter of one kind, if it can have one.
Source = Callable[[RequestState, Frontier], Drafter | None]
