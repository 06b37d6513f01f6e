"""Where a prompt starts from, given what is cached, and which snapshots it leaves in its turn."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sash.cache.groups import window_pages
from sash.cache.prefix import Node, PageKeys, PrefixCache, common_length
from sash.kernels.paging import PAGE_SIZE
from sash.topology import LayerRows, Topology

# An edit recomputes at most this many old tokens for each one between it and the end.
_RECOMPUTE_FACTOR = 3


@dataclass(frozen=True)
class Plan:
    """The defaults are for a sequence that reuses nothing and caches nothing."""

    cone: Sequence[LayerRows]
    keys: PageKeys | None = None  # of its prompt, if it is to be cached
    salt: str = ""
    matched: Sequence[Node] = ()
    # Boundaries to snapshot.
    ends: Sequence[int] = ()
    spaced: Sequence[int] = ()
    forks: Sequence[int] = ()  # where other sequences branch off from this one


def plan_reuse(
    topology: Topology,
    prefixes: PrefixCache,
    keys: PageKeys,
    length: int,
    upcoming: Iterable[PageKeys],
    salt: str,
    blocks: Sequence[range] = (),
) -> Plan:
    """Plans a prompt of `length` tokens. `upcoming` are the prompts that wait behind it.

    An example, with ten local layers whose window is 129 keys, under one global layer. A prompt of
    6,500 tokens is cached: its 101 global pages, and snapshots at boundaries 94 and 99 to 101.
    It comes again with token 6,200 changed.

    1. The tree matches 96 pages, or 6,144 tokens. The global layer can use them all.
    2. The local layers lack the window at 96. They can resume from the snapshot at 94, which
       recomputes 128 tokens. Or they can replay: each rebuilds its window from the layer below,
       which recomputes up to 1,280. The cone takes the cheaper, and starts at token 6,016.
    3. The new sequence snapshots its ends (100 and 101), the fork at 96, where the old prompt
       goes another way, and spaced boundaries for later edits, among those that it has (94) or is
       about to compute (96 on).

    Had the token 3,000 changed, no snapshot would be near, and the replay would win.
    """
    usable = keys[: (length - 1) // PAGE_SIZE]  # a token must be left to make logits from
    matched = prefixes.lookup(usable, salt)
    shared = prefixes.global_length(matched)
    cached = {b for b in range(shared + 1) if prefixes.has_snapshot(matched, b)}

    def windows_at(local_boundary: int, global_boundary: int) -> list[range]:
        """For each layer, the positions that its window holds there, in whole pages."""
        pages = (
            window_pages(
                shape.window, global_boundary if shape.window.is_global else local_boundary
            )
            for shape in topology.shapes
        )
        return [range(numbers.start * PAGE_SIZE, numbers.stop * PAGE_SIZE) for numbers in pages]

    held = windows_at(max(cached), shared)
    start = min(topology.cone(length, length - 1, held)[0])

    branchings = {common_length(usable, other) for other in upcoming}
    if blocks:  # the next prompt may well ask something else of the last image
        branchings.add(blocks[-1].stop // PAGE_SIZE)
    for count, node in enumerate(matched, 1):
        our_children = 1 if count < len(matched) else 0
        if len(node.children) > our_children:
            branchings.add(count)
    forks = [b for b in sorted(branchings) if b in cached or b >= max(shared, start / PAGE_SIZE)]
    ends = forks + [b for b in prompt_ends(length) if b in cached or b >= shared]
    candidates = sorted({*cached, *range(shared, len(keys) + 1)})
    spaced = spaced_snapshots(topology, candidates, len(keys))
    # The snapshots' keys are wanted outputs too, or the cone would leave holes in them.
    earliest = min({*ends, *spaced} - cached, default=len(keys))
    kept = [positions.start for positions in windows_at(earliest, earliest)]
    cone = topology.cone(length, length - 1, held, kept)
    return Plan(cone, keys, salt, matched, ends, spaced, forks)


def prompt_ends(length: int) -> range:
    """A prompt's last two boundaries. Two, since a chat template may rewrite its end."""
    last = (length - 1) // PAGE_SIZE
    return range(max(0, last - 1), last + 1)


def spaced_snapshots(topology: Topology, boundaries: Sequence[int], end: int) -> list[int]:
    """The fewest of the sorted `boundaries` that keep every edit within `_RECOMPUTE_FACTOR`.

    Distances from the end shrink fourfold from one to the next. That stays true as the end moves
    on, so a growing sequence need only thin out what it has. The farthest lies where starting
    afresh, or a replay, becomes good enough.
    """
    factor = _RECOMPUTE_FACTOR
    reach = min(end / (factor + 1), topology.worst_replay / PAGE_SIZE / factor)
    index, chosen = max(0, bisect_right(boundaries, end - reach) - 1), []
    while index < len(boundaries):
        chosen.append(boundaries[index])
        nearer = end - (end - chosen[-1]) / (factor + 1)
        index = max(index + 1, bisect_right(boundaries, nearer) - 1)
    return chosen
