"""What every source of guesses provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sash.cache.sequence import SequencePages
from sash.engine.state import RequestState

_PRIOR_WEIGHT = 6  # in guesses
_MEMORY = 0.97  # the weight that is left to an outcome after each later one


class HitRate:
    """How often one request's guesses of one kind have lately been right."""

    def __init__(self, prior: float) -> None:
        self.chance = self._prior = prior
        self._weight: float = _PRIOR_WEIGHT

    def record(self, hit: bool) -> None:
        self._weight = self._weight * _MEMORY + 1
        self.chance += (hit - self.chance) / self._weight

    def fade(self) -> None:
        """Moves it toward its prior, for a step in which it was not put to the test."""
        self.chance += (self._prior - self.chance) * (1 - _MEMORY)


class Guess(NamedTuple):
    token: int
    hit_rate: HitRate


class Drafter(ABC):
    """Serves one running request, whose new tokens it reads from the request's state."""

    @abstractmethod
    def guess(self, draft: Sequence[int]) -> Guess | None:
        """The token that would follow the request's own and then `draft`.

        Between two steps, each call's draft extends that of the call before.
        """

    def close(self) -> None:  # noqa: B027 (few hold anything)
        """Releases what it holds, once the request has finished or was preempted."""


class ModelDrafter(Drafter):
    """A drafter that runs a model. That takes time, so it is asked only when it may pay."""

    # The chance that a guess is right, by the probability that the model itself gives it.
    _PRIORS = (0.25, 0.4, 0.55, 0.65, 0.75, 0.85, 0.95)

    def __init__(self) -> None:
        self.hit_rate = HitRate(0.7)  # of all its guesses
        self._by_confidence = list(map(HitRate, self._PRIORS))

    def _rated(self, token: int, probability: float) -> Guess | None:
        if not 0 < probability < 2:  # its logits were not finite
            return None
        band = min(int(probability * len(self._PRIORS)), len(self._PRIORS) - 1)
        return Guess(token, self._by_confidence[band])


# Gives a request its drafter of one kind, if it can have one.
Source = Callable[[RequestState, SequencePages], Drafter | None]
