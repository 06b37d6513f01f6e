"""The hot part of an output head: the few tokens that one request is likely to draw."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from sash.kernels.arrays import Array, HostArray
from sash.kernels.interface import AnyKernels, Shortlist
from sash.kernels.program import Head
from sash.model.logits import Logits

# Vocabularies start with their commonest tokens, so these are hot from the start.
FIRST_SHARE, _MOST_FIRST = 1 / 4, 8192
MAX_ADDED_SHARE = 1 / 8  # each shortlist holds a copy of the rows that are added
# The first row of logits adds so many of its likeliest cold tokens, and the nth an nth as many.
_GROWTH_SHARE, _MOST_GROWTH = 1 / 32, 2560
_SLOWEST_GROWTH = 128  # the most that n counts, since a text's subject moves on
_UNLIKELY = math.log(2e-6)  # tokens below this are not worth ranking


class HotTokens:
    """They come from this request alone, so no timing tells of another's text."""

    def __init__(self, kernels: AnyKernels, vocabulary: int) -> None:
        self._kernels, self._vocabulary = kernels, vocabulary
        self._first = min(math.ceil(vocabulary * FIRST_SHARE), _MOST_FIRST)
        self._capacity = int(vocabulary * MAX_ADDED_SHARE)
        self._is_cold: HostArray
        self._rows = 0  # of logits that it has learnt from
        self._clear()

    def __contains__(self, token: int) -> bool:
        return not self._is_cold[token]

    def add(self, tokens: Iterable[int]) -> None:
        if new := {token for token in tokens if self._is_cold[token]}:
            self._append(list(new))

    def add_likely(self, logits: Array, log_sum_exp: Sequence[float]) -> None:
        totals, size = np.array(log_sum_exp, np.float32), self._vocabulary
        is_likely = logits > totals[:, None] + _UNLIKELY
        places = np.flatnonzero(np.logical_and(is_likely, self._is_cold, out=is_likely))
        self._rows = min(self._rows + len(logits), _SLOWEST_GROWTH)
        count = math.ceil(min(size * _GROWTH_SHARE, _MOST_GROWTH) * len(logits) / self._rows)
        if count < len(places):
            surprises = totals[places // size] - logits.ravel()[places]
            places = places[surprises.argpartition(count)[:count]]
        self._append(list({*(places % size).tolist()}))

    def logits(self, head: Head, vocabulary: int, hidden: Array) -> Logits:
        """A model's or a draft's, with -inf for every cold token."""
        # It is out of the dict while it changes, in case of Ctrl-C.
        shortlist, count = self._shortlists.pop(id(head), (None, 0))
        if shortlist is None:
            shortlist = self._kernels.shortlist(head, min(self._first, vocabulary), self._capacity)
        if count < len(self._added):
            shortlist.add([token for token in self._added[count:] if token < vocabulary])
        self._shortlists[id(head)] = shortlist, len(self._added)
        return Logits(self._kernels, hidden, *shortlist.logits(hidden))

    def _append(self, tokens: list[int]) -> None:
        """If there is no room for these cold ones, it first forgets all that were added before."""
        if len(self._added) + len(tokens := tokens[: self._capacity]) > self._capacity:
            self._clear()
        self._is_cold[tokens] = False
        self._added += tokens

    def _clear(self) -> None:
        self._shortlists: dict[int, tuple[Shortlist, int]] = {}  # and how many each was given
        self._added, self._rows = list[int](), 0
        is_cold = np.ones(self._vocabulary, bool)
        is_cold[: self._first] = False
        self._is_cold = is_cold
