"""Measures of what a model does with its past, through the engine's public calls."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise, product
from statistics import fmean
from typing import Any

from sash.errors import SashError
from sash.llm import LLM

Track = Callable[[Sequence[Any]], Iterable[Any]]  # shows the progress through some work

DEFAULT_CONTEXT = 2048
_DISTANCES, _BINS, _SHORTEST_TEXT = 24, 24, 64
_KEY_DIGITS = 5
_NEEDLE = " The pass key is {0}. Remember that {0} is the pass key."
_QUESTION = " What is the pass key? The pass key is"
_FILLER = " The river runs past the mill. Rain falls on the roof. A cart goes down the lane."


@dataclass(frozen=True)
class Reach:
    context: int
    receptive_field: int | None
    windows: list[int]
    distances: list[int]  # 0 is the last token itself
    changes: list[float]  # the total variation of the next token's distribution


@dataclass(frozen=True)
class Needle:
    lengths: list[int]
    depths: list[float]  # 0 is the start of the text, and 1 its end
    trials: int
    found: list[list[float]]  # by depth and length, the share of trials that gave the key


@dataclass(frozen=True)
class Perplexity:
    context: int
    passages: int
    text_tokens: int  # of which the passages are the first
    starts: list[int]  # of each stretch of positions; the last ends at the context
    perplexities: list[float]


def reach(
    llm: LLM, text: str | None, context: int | None, trials: int, seed: int, track: Track = iter
) -> Reach:
    """Replaces one token at a time. Without a text, the tokens are random."""
    field, rng = llm.spec.topology.receptive_field, random.Random(seed)
    tokens = _tokens(llm, text, context or _SHORTEST_TEXT) if text is not None else []
    wanted = min(2 * field if field else DEFAULT_CONTEXT, llm.spec.positions)
    context = context or min(wanted, len(tokens) or wanted)
    llm.engine.capacity.check_prompt(context)
    start = llm.tokenizer.encode("") if llm.tokenizer else []
    tokens = tokens or start + rng.choices(range(llm.spec.vocabulary), k=context)
    windows = sorted({layer.window.size for layer in llm.spec.layers if not layer.window.is_global})
    spaced = {round(context ** (step / _DISTANCES)) - 1 for step in range(_DISTANCES + 1)}
    edges = {edge - back for edge in (*windows, field) if edge for back in (0, 1)}
    distances = sorted(distance for distance in spaced | edges if distance < context)

    def distribution(prompt: Sequence[int]) -> dict[int, float]:
        out = llm.generate(prompt, max_tokens=1, top_logprobs=llm.spec.vocabulary)
        return {token: math.exp(logprob) for token, logprob in out.top_logprobs[0]}

    tokens, changes = tokens[:context], {distance: list[float]() for distance in distances}
    before = distribution(tokens)
    for distance, _ in track(list(product(distances, range(trials)))):
        changed = list(tokens)
        step = rng.randrange(1, llm.spec.vocabulary)
        changed[-1 - distance] = (changed[-1 - distance] + step) % llm.spec.vocabulary
        moved = (abs(after - before[token]) for token, after in distribution(changed).items())
        changes[distance].append(math.fsum(moved) / 2)
    return Reach(context, field, windows, distances, [fmean(trial) for trial in changes.values()])


def needle(
    llm: LLM,
    text: str | None,
    context: int | None,
    steps: int,
    trials: int,
    seed: int,
    track: Track = iter,
) -> Needle:
    """Hides a pass key in a text, asks for it at the end, and decodes greedily."""
    tokenizer, rng = llm.inputs.require_tokenizer("the needle probe"), random.Random(seed)
    given = _tokens(llm, text, context or _SHORTEST_TEXT) if text is not None else []
    context = context or min(DEFAULT_CONTEXT, llm.spec.positions, len(given) or DEFAULT_CONTEXT)
    start, question = tokenizer.encode(""), tokenizer.encode_piece(_QUESTION)
    answer_tokens = _KEY_DIGITS + 1  # at worst one for each digit, and the space
    overhead = (
        len(start + question + tokenizer.encode_piece(_NEEDLE.format(""))) + 3 * answer_tokens
    )
    if context < 2 * overhead:
        raise SashError(f"the needle probe needs a context of at least {2 * overhead} tokens")
    llm.engine.capacity.check_prompt(context)
    hay = given[len(start) :] or tokenizer.encode_piece(_FILLER)
    lengths = sorted({max(2 * overhead, context >> step) for step in range(steps)})
    depths = [step / (steps - 1) for step in range(steps)]

    found = [[0 for _ in lengths] for _ in depths]
    for column, row, _ in track(list(product(range(len(lengths)), range(steps), range(trials)))):
        key = str(rng.randrange(10 ** (_KEY_DIGITS - 1), 10**_KEY_DIGITS))
        hidden = tokenizer.encode_piece(_NEEDLE.format(key))
        room = lengths[column] - len(start + hidden + question) - answer_tokens
        filler, at = list(islice(cycle(hay), room)), round(depths[row] * room)
        prompt = [*start, *filler[:at], *hidden, *filler[at:], *question]
        out = llm.generate(prompt, max_tokens=answer_tokens, temperature=0, repetition_penalty=1)
        found[row][column] += out.text.lstrip().startswith(key)
    return Needle(lengths, depths, trials, [[count / trials for count in row] for row in found])


def perplexity(
    llm: LLM, text: str, context: int | None, passages: int, track: Track = iter
) -> Perplexity:
    """Cuts the text into passages, scores each from its start, and averages them by position."""
    tokens = _tokens(llm, text, max(context or 0, _SHORTEST_TEXT))
    context = context or min(len(tokens), DEFAULT_CONTEXT, llm.spec.positions)
    if context < _SHORTEST_TEXT:
        raise SashError(f"the perplexity probe needs a context of at least {_SHORTEST_TEXT} tokens")
    start = llm.inputs.require_tokenizer("a text").encode("")
    body, size = tokens[len(start) :], context - len(start)
    firsts = range(0, len(body) - size + 1, size)[:passages]
    scores = [llm.score([*start, *body[first : first + size]]) for first in track(firsts)]
    edges = [1 + (context - 1) * step // _BINS for step in range(_BINS + 1)]
    perplexities = [
        math.exp(-fmean(score for passage in scores for score in passage[low - 1 : high - 1]))
        for low, high in pairwise(edges)
    ]
    return Perplexity(context, len(firsts), len(tokens), edges[:-1], perplexities)


def _tokens(llm: LLM, text: str, least: int) -> list[int]:
    tokens = llm.inputs.require_tokenizer("a text").encode(text)
    if len(tokens) < least:
        raise SashError(f"the text has {len(tokens):,} tokens, and the probe needs {least:,}")
    return tokens
