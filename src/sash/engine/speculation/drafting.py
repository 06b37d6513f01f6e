"""One request's part in speculation: its drafters, its hot tokens and its guesses."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from sash.engine.scheduler import Scheduled
from sash.engine.speculation.drafter import Drafter, Frontier, HitRate, Source
from sash.errors import SashError
from sash.kernels.arrays import Array
from sash.kernels.interface import Draw
from sash.kernels.step import Chunk
from sash.model.decoder import Decoder
from sash.model.hot_tokens import HotTokens
from sash.model.logits import Logits

_PROBES = 4  # further draws from its first logits, which show at once if guessing is hopeless
_MARGIN = 0.1  # by which the recent hit rate may fall short of the steady one by chance
_HOT_CONTEXT = 2048  # of its latest tokens are hot from the start
# Below this hit rate, as at a high temperature, only some steps spend time on the hot tokens.
_HOPELESS, _HOPELESS_PERIOD = 0.6, 16


class Drafting:
    def __init__(self, entry: Scheduled, sources: Sequence[Source]) -> None:
        self.state, self._sources = entry.state, sources
        self.frontier = Frontier(entry.sequence, entry.state.sampling)
        self._hits, self._recent_hits = HitRate(0.96, memory=100), HitRate(0.96, memory=20)
        self.unscored: list[tuple[int, int, HitRate]] = []  # guesses, with their depths and tokens
        self.draft: list[int] = []  # the step may have rows for only its first tokens
        self._length = entry.state.length
        self.rests_until = 0  # the request's length at which its drafters are asked again
        # Within a step.
        self.entry, self.room = entry, 0
        self.rows: list[Array] = []  # out of the last layer, for the first of its chunk's tokens

    @cached_property
    def drafters(self) -> list[Drafter]:
        return [d for source in self._sources if (d := source(self.state, self.frontier))]

    @property
    def hot_chance(self) -> float:
        """The chance that a guess from its hot tokens is right. A run of misses lowers it fast."""
        return min(self._hits.chance, self._recent_hits.chance + _MARGIN)

    @property
    def is_hopeless(self) -> bool:
        return self._recent_hits.chance < _HOPELESS

    def close(self) -> None:
        for drafter in vars(self).get("drafters", ()):
            drafter.close()

    def start_step(self, entry: Scheduled, room: int) -> None:
        """Scores the last step's guesses. `room` is the longest draft that this one may have."""
        state, draft, frontier = self.state, self.draft, self.frontier
        stop = min(state.length, self._length + len(draft) + 1)
        tokens = list(state.tokens(self._length, stop)) if self.unscored else []
        for depth, token, hit_rate in self.unscored:
            if depth < len(tokens) and tokens[:depth] == draft[:depth]:
                hit_rate.record(token == tokens[depth])
        self._length, self.unscored, self.draft = state.length, [], []
        self.entry, self.room, self.rows = entry, room, []
        frontier.depth, frontier.sampling, frontier.hidden = 0, state.sampling, state.hidden

    def uncomputed(self) -> Chunk:
        """The end of its chunk, which has not been through the layers."""
        chunk, done = self.entry.chunk, len(self.rows)
        tokens = chunk.tokens[done:]
        return Chunk(tokens, chunk.start + done, chunk.cone, chunk.tables, len(tokens))

    def guess_from_rows(self, decoder: Decoder, rows: Array) -> bool:
        """Draws from the hot head as `draw_tokens` will from the whole, given its newest rows.

        The draft is cut where it differs, and gains the token drawn. Returns whether to go on.
        """
        frontier, computed, hot = self.frontier, self.entry.draft, self.frontier.hot
        if hot is None or len(computed) == self.room:
            return False
        hot.add(computed[frontier.depth :])
        logits = hot.logits(decoder.output, decoder.spec.vocabulary, rows)
        if not all(map(math.isfinite, logits.log_sum_exp)):
            return False  # the whole head must see such a row
        if not frontier.depth:
            frontier.sampling = frontier.sampling.fork()
        sampling, depth = frontier.sampling, frontier.depth
        with suppress(SashError):  # as when a grammar allows no hot token
            for row in range(len(rows)):
                token = sampling.advance(logits.sample([sampling.next_draw(row)])[0])
                if depth + row == len(computed) or token != computed[depth + row]:
                    break
            depth += row
            self.draft, frontier.depth = [*computed[:depth], token], depth + 1
            self.unscored = [guess for guess in self.unscored if guess[0] <= depth]
            self.rows, frontier.hidden = self.rows[: depth + 1], logits.hidden(row)
            self.entry.set_draft(computed[:depth])
            return token not in self.state.request.end_tokens
        return False

    def learn(self, entry: Scheduled, logits: Logits, decoder: Decoder) -> None:
        """Brings its hot tokens up to date with what a step drew."""
        state, frontier = self.state, self.frontier
        tokens = [drawn.token for drawn in entry.update.tokens]
        is_new = frontier.hot is None
        if (hot := frontier.hot) is None:
            hot = HotTokens(decoder.kernels, decoder.spec.vocabulary)
            hot.add(state.tokens(max(0, state.length - _HOT_CONTEXT), state.length))
            frontier.hot = hot
        else:
            # Where nothing was guessed, a hot token would nearly always have been.
            guesses = self.draft[: frontier.depth] if entry is self.entry else []
            for depth, token in enumerate(tokens):
                for rate in (self._hits, self._recent_hits):
                    rate.record(token == guesses[depth] if guesses[depth:] else token in hot)
            hot.add(tokens)
        if not self.is_hopeless or state.length % _HOPELESS_PERIOD == 0:
            rows = slice(entry.first_row, entry.first_row + len(tokens))
            hot.add_likely(logits.values[rows], logits.log_sum_exp[rows])
        if is_new:
            # Unfiltered, since the few tokens that a filter leaves have just been made hot.
            settings = state.request.params.unfiltered_settings
            draws = [Draw(entry.first_row, settings, seed) for seed in range(_PROBES)]
            for token in logits.sample(draws):
                self._recent_hits.record(token in hot)
