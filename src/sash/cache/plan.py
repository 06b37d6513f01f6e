"""Where a prompt starts from, given what is retained, and which windows it retains in its turn."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sash.cache.trail import Found, Text, Trail, Trails, common_pages, text_of, window_pages
from sash.paging import PAGE_SIZE
from sash.topology import LayerRows, Topology

# An edit recomputes at most this many old tokens for each one between it and the end.
_REDO = 3


@dataclass(frozen=True)
class Plan:
    cone: Sequence[LayerRows]
    trail: Trail | None = None  # to be retained, as yet without pages; None for no reuse
    found: Found | None = None  # what the tables and the trail may start with
    forks: Sequence[int] = ()  # the boundaries at which other sequences part from this one


def plan_reuse(
    topology: Topology,
    trails: Trails,
    prompt: Sequence[int],
    coming: Iterable[Text],
    salt: str = "",
) -> Plan:
    """`coming` are prompts that wait their turn, and may start from where they part from this."""
    length, text = len(prompt), text_of(prompt)
    usable = text[: (length - 1) // PAGE_SIZE]  # a token must be left to make logits from
    found, matches = trails.find(usable, salt)
    shared = min((len(found[kind]) for kind in trails.whole), default=max(matches, default=0))
    cached = {b for b in range(shared + 1) if trails.has_window(found, b)}

    def spans(shape_boundaries: Iterable[int]) -> list[range]:
        pages = map(window_pages, (shape.window for shape in topology.shapes), shape_boundaries)
        return [range(numbers.start * PAGE_SIZE, numbers.stop * PAGE_SIZE) for numbers in pages]

    # The cone itself chooses between the nearest window and a replay: it takes the fewer rows.
    held = spans(shared if shape.window.is_global else max(cached) for shape in topology.shapes)
    start = min(topology.cone(length, length - 1, held)[0])

    within_reach = sorted({*cached, *range(shared, len(text) + 1)})
    partings = {count for count, parts in matches.items() if parts}
    partings.update(common_pages(usable, other) for other in coming)
    forks = [b for b in sorted(partings) if b in cached or b >= max(shared, start / PAGE_SIZE)]
    tips = forks + [b for b in prompt_ends(length) if b in cached or b >= shared]
    spares = spaced_windows(topology, within_reach, len(text))
    # Windows that are to be retained are wanted outputs too, or the cone would leave holes.
    first = min({*tips, *spares} - cached, default=len(text))
    kept = [span.start for span in spans([first] * len(topology.shapes))]
    cone = topology.cone(length, length - 1, held, kept)
    trail = Trail(text, [{} for _ in found], tips, spares, running=True, salt=salt)
    return Plan(cone, trail, found, forks)


def prompt_ends(length: int) -> range:
    """Where the same prompt starts again, and a page earlier: chat templates rewrite its end."""
    last = (length - 1) // PAGE_SIZE
    return range(max(0, last - 1), last + 1)


def spaced_windows(topology: Topology, boundaries: Sequence[int], end: int) -> list[int]:
    """The fewest of the sorted `boundaries` that keep every edit within `_REDO`, ascending.

    Distances from the end shrink fourfold from one to the next. That stays true as the end moves
    on, so a growing sequence need only thin out what it has. The farthest lies where starting
    afresh, or a replay, becomes good enough.
    """
    reach = min(end / (_REDO + 1), topology.worst_replay / PAGE_SIZE / _REDO)
    index, chosen = max(0, bisect_right(boundaries, end - reach) - 1), []
    while index < len(boundaries):
        chosen.append(boundaries[index])
        nearer = end - (end - chosen[-1]) / (_REDO + 1)
        index = max(index + 1, bisect_right(boundaries, nearer) - 1)
    return chosen
