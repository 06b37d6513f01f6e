"""What sequences leave behind for later ones to reuse, and the order in which it is given up.

Only whole pages are retained, so everything here counts in pages. Boundary `b` is the position at
which page `b` starts, and its window is the pages that a query at that position sees.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from sash.cache.pool import Page, PagePool
from sash.paging import PAGE_SIZE, pages_of
from sash.window import Window

Text = list[bytes]  # the tokens of each whole page
Found = list[dict[int, Page]]  # for each kind, by page number

# Trails that share their pages cost the budget little, but each has its own text and tables. This
# bounds those at about 170 MB.
MOST_TEXT_PAGES = 1 << 18


def text_of(tokens: Sequence[int]) -> Text:
    starts = range(0, len(tokens) - PAGE_SIZE + 1, PAGE_SIZE)
    return [array("q", tokens[start : start + PAGE_SIZE]).tobytes() for start in starts]


def common_pages(first: Text, second: Text) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def window_pages(window: Window, boundary: int) -> range:
    live = window.live(boundary * PAGE_SIZE)
    return pages_of(live.start, live.stop)


def anchor_pages(window: Window) -> range:
    return pages_of(0, window.first)


def needed_pages(window: Window, boundary: int) -> list[int]:
    return [*anchor_pages(window)[:boundary], *window_pages(window, boundary)]


@dataclass(eq=False)
class Trail:
    """One sequence's global pages from its start, and its local ones in a few windows."""

    text: Text
    pages: Found
    tips: list[int] = field(default_factory=list)  # the boundaries that a next turn starts from
    spares: list[int] = field(default_factory=list)  # the others, the first to be given up first
    running: bool = False
    salt: str = ""  # only requests with the same one may see it

    @property
    def length(self) -> int:
        """Up to the last page held. While a prompt is being read, the text runs on past it."""
        return 1 + max(max(pages, default=-1) for pages in self.pages)


class Trails:
    def __init__(self, pool: PagePool, windows: Sequence[Window]) -> None:
        self._pool = pool
        self.local = {kind: w for kind, w in enumerate(windows) if not w.is_global}
        self.whole = [kind for kind in range(len(windows)) if kind not in self.local]
        self.all: list[Trail] = []  # the least recently used first

    def find(self, text: Text, salt: str) -> tuple[Found, dict[int, bool]]:
        """The pages retained for a prefix of `text`, and the length of each prefix that a trail
        has in common with it, mapped to whether a trail goes on differently from there."""
        found: Found = [{} for _ in self._pool.page_bytes]
        matches: dict[int, bool] = {}
        for trail in reversed(self.all):
            alike = trail.salt == salt and trail.text[:1] == text[:1]
            if alike and (count := common_pages(trail.text, text)):
                matches[count] = matches.get(count) or len(trail.text) > count
                for kind, (ours, theirs) in enumerate(zip(found, trail.pages, strict=True)):
                    if kind in self.local or len(ours) < count:
                        ours.update(
                            {n: p for n, p in theirs.items() if n < count and n not in ours}
                        )
        return found, matches

    def has_window(self, pages: Found, boundary: int) -> bool:
        return all(
            number in pages[kind]
            for kind, window in self.local.items()
            for number in needed_pages(window, boundary)
        )

    def hold(self, trail: Trail, offered: Sequence[Iterable[tuple[int, Page]]] = ()) -> None:
        """Makes the trail hold the pages that it is meant to, out of its own and those offered."""
        for pages, more in zip(trail.pages, offered, strict=False):
            pages.update({n: self._pool.share(page) for n, page in more if n not in pages})
        for kind, window in self.local.items():
            wanted = {n for b in trail.tips + trail.spares for n in needed_pages(window, b)}
            for number in trail.pages[kind].keys() - wanted:
                self._pool.give_back(trail.pages[kind].pop(number))

    def retire(self, trail: Trail, replaces: bool) -> None:
        """The trail's sequence has ended. If it `replaces`, the trails that it continues go."""
        trail.running = False
        self.all.remove(trail)
        for other in self.all.copy() if replaces else ():
            continued = common_pages(other.text, trail.text) == len(other.text)
            if continued and other.salt == trail.salt and not other.running:
                self.forget(other)
        self.all.append(trail)
        if not any(trail.pages):
            self.forget(trail)
        excess = sum(len(other.text) for other in self.all) - MOST_TEXT_PAGES
        for other in self.all[:-1]:
            if excess > 0 and not other.running:
                excess -= len(other.text)
                self.forget(other)

    def forget(self, trail: Trail) -> None:
        self.all.remove(trail)
        for pages in trail.pages:
            while pages:
                self._pool.give_back(pages.popitem()[1])

    def evict_until(self, enough: Callable[[], bool]) -> None:
        steps = self._evictions()
        while not enough() and next(steps, False):
            pass

    def _evictions(self) -> Iterator[bool]:
        """Gives up a little more at each step. In the end only running sequences hold pages."""
        trails = sorted(self.all, key=lambda trail: trail.running)
        for trail in trails:
            # Giving up a window that is yet to be computed would free nothing.
            for boundary in [b for b in trail.spares if self.has_window(trail.pages, b)]:
                trail.spares.remove(boundary)
                self.hold(trail)
                yield True
        for trail in trails:
            # The global pages go last, since a window can be replayed from them.
            while boundaries := trail.spares or trail.tips:
                del boundaries[0]
                self.hold(trail)
                yield True
            if not trail.running:
                while self.whole and len(trail.text) > 1:
                    trail.text.pop()
                    for kind in self.whole:
                        self._pool.give_back(trail.pages[kind].pop(len(trail.text)))
                    yield True
                self.forget(trail)
                yield True
