"""The merges of a BPE vocabulary, as few as will do.

A token is formed in any text by the same steps as when it stands alone, since a merge across its
edge would prevent it. So only the last of those steps can ever produce it. If "ab" ranks before
"bc", then "abc" is always made of "ab" and "c", and the merge of "a" and "bc" is dead. Half the
merges of Gemma, Llama 3 and gpt-oss are dead, and each costs time and memory at every start.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

from sash.checkpoint.gguf.metadata import PackedList
from sash.checkpoint.gguf.tokens import NORMAL, PREFIX, Tokens
from sash.errors import SashError, shown
from sash.text.gguf.merge_cache import cached_ids

Merges = list[tuple[str, str]]

_VERSION = b"1"  # of the cache: raise it when the same file would give other merges
_FEWEST_CACHED = 10_000  # tokens; fewer take under 0.1 s
_LONGEST = 4096  # characters in a token, since the time to merge them is quadratic


def scored_merges(
    scores: PackedList, tokens: Tokens, texts: list[str], ids: Mapping[str, int]
) -> Merges:
    """SentencePiece joins the neighbours that make the token of the highest score."""

    def derive() -> "array[int]":
        pieces = {
            text: score
            for text, score, kind in zip(texts, scores.unpack(), tokens.types, strict=False)
            if kind == NORMAL
        }
        if any(map(math.isnan, pieces.values())):
            raise SashError(f"{PREFIX}scores holds NaN")
        if len(set(pieces.values())) == 1:
            # A file converted from tokenizer.json has no real scores. In Llama's and Mistral's
            # vocabularies they fall with the id, but runs of spaces come last.
            pieces = {text: -ids[text] if text.strip("▁") else -math.inf for text in pieces}
        # Those runs tie, and the leftmost pair wins a tie, so that one run grows to its longest.
        order = sorted(sorted(pieces, key=len, reverse=True), key=pieces.__getitem__, reverse=True)
        return _live_merges(order, _ranks(order), "", ids)

    return _kept(derive, scores, tokens, texts)


def listed_merges(
    merges: PackedList, tokens: Tokens, texts: list[str], ids: Mapping[str, int]
) -> Merges:
    """Each is stored as its two tokens with a space between."""

    def checked() -> list[str]:
        lines: list[str] = merges.unpack()
        for line in lines:
            if line.count(" ") != 1 or line.replace(" ", "") not in ids:
                raise SashError(f"{PREFIX}merges holds {shown(line)}, which makes no token")
        return lines

    def derive() -> "array[int]":
        return _live_merges(texts, _ranks(checked()), " ", ids)

    if merges.count <= len(texts):  # at most a few are dead
        return [line.partition(" ")[::2] for line in checked()]
    return _kept(derive, merges, tokens, texts)


def _live_merges(
    texts: Iterable[str], ranks: Mapping[str, int], joint: str, ids: Mapping[str, int]
) -> "array[int]":
    """Left and right ids in turn, by rank. A pair's key in `ranks` is left + joint + right."""
    rank_of, never, live = ranks.get, 1 << 29, {}
    for text in texts:
        if len(parts := list(text)) > _LONGEST:
            raise SashError(f"a token has {len(text):,} characters; the limit is {_LONGEST:,}")
        pairs = [rank_of(left + joint + right, never) for left, right in pairwise(parts)]
        while len(pairs) > 1 and (best := min(pairs)) != never:
            at = pairs.index(best)
            joined = parts[at] = parts[at] + parts.pop(at + 1)
            del pairs[at]
            if at:
                pairs[at - 1] = rank_of(parts[at - 1] + joint + joined, never)
            if at < len(pairs):
                pairs[at] = rank_of(joined + joint + parts[at + 1], never)
        if len(pairs) == 1 and pairs[0] != never and parts[0] in ids and parts[1] in ids:
            live[pairs[0]] = ids[parts[0]], ids[parts[1]]
    return array("I", [token for rank in sorted(live) for token in live[rank]])


def _ranks(items: list[str]) -> dict[str, int]:
    return dict(zip(items, range(len(items)), strict=True))


def _kept(
    derive: Callable[[], "array[int]"], ranking: PackedList, tokens: Tokens, texts: list[str]
) -> Merges:
    if len(texts) < _FEWEST_CACHED:
        pairs = derive()
    else:
        types = bytes(map(NORMAL.__eq__, tokens.types[: len(texts)]))
        inputs = [_VERSION, tokens.spellings.data, types, ranking.code.encode(), ranking.data]
        pairs = cached_ids(inputs, derive)
    spellings = map(texts.__getitem__, pairs)
    return list(zip(spellings, spellings, strict=True))
