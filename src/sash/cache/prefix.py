"""The prefix cache: a tree of whole pages of tokens, and the order in which they are evicted.

Only whole pages are cached, so everything here counts in pages. Boundary `b` is the position at
which page `b` starts. A global layer's page stays as long as its node does. A local layer's page
stays only while some snapshot needs it: the window at a boundary, from which a prompt can resume.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from sash.cache.groups import KVGroups
from sash.cache.pool import PagePool
from sash.kernels.paging import PAGE_SIZE, Page

# The prefix cache's keys: each full page's token ids, and the digests of the images that start in
# it. A page is found only through those before it, so that covers an image's later pages too.
PageKeys = Sequence[bytes]
TOKEN_BYTES, DIGEST_BYTES = 4 * PAGE_SIZE, 32  # of a key
PageId = tuple[int, int]  # a KV group, and a page's number in its sequence

# Prefixes that share their pages cost the budget little, but each has a path and may have nodes.
# This bounds those at about 200 MB.
MAX_PREFIX_PAGES = 1 << 18


def page_keys(tokens: Sequence[int], images: Iterable[tuple[int, bytes]] = ()) -> list[bytes]:
    """`images` has the index of each one's first token, which may lie outside, and its digest."""
    data, size = array("i", tokens).tobytes(), TOKEN_BYTES
    keys = [data[start : start + size] for start in range(0, len(data) - size + 1, size)]
    for start, digest in images:
        if 0 <= start // PAGE_SIZE < len(keys):
            keys[start // PAGE_SIZE] += digest
    return keys


def tokens_of(keys: Iterable[bytes]) -> "array[int]":
    return array("i", b"".join(key[:TOKEN_BYTES] for key in keys))


def images_of(keys: Iterable[bytes]) -> list[tuple[int, bytes]]:
    """As `page_keys` takes them, but with the start of each one's page."""
    return [
        (number * PAGE_SIZE, key[at : at + DIGEST_BYTES])
        for number, key in enumerate(keys)
        for at in range(TOKEN_BYTES, len(key), DIGEST_BYTES)
    ]


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many pages, or tokens, the two start with alike."""
    differing = compress(count(), map(ne, first, second))
    return next(differing, min(len(first), len(second)))


class Node:
    """One page of tokens, after those of its ancestors. It lives while a prefix runs through it."""

    __slots__ = ("children", "key", "pages", "parent", "pins", "prefixes")

    def __init__(self, parent: "Node | None", key: bytes, groups: int) -> None:
        self.parent, self.key = parent, key
        self.children: dict[bytes, Node] = {}
        self.prefixes: dict[CachedPrefix, None] = {}  # an ordered set of those that end here
        self.pages: list[Page | None] = [None] * groups
        self.pins = [0] * groups  # how many prefixes have snapshots on each local page


@dataclass(eq=False)
class CachedPrefix:
    """What one sequence keeps cached. A running one has nodes for pages not yet computed."""

    root: Node  # there is one for each salt, so that salts share nothing
    path: list[Node] = field(default_factory=list)
    # Boundaries. A next turn starts from an end snapshot. The extra ones serve edits and
    # branches, and are evicted first, in their order.
    end_snapshots: list[int] = field(default_factory=list)
    extra_snapshots: list[int] = field(default_factory=list)
    pinned: set[PageId] = field(default_factory=set)

    @property
    def leaf(self) -> Node:
        return self.path[-1] if self.path else self.root


class PrefixCache:
    """Each operation takes time in the length of one prefix, however many are cached."""

    def __init__(self, pool: PagePool, groups: KVGroups) -> None:
        self._pool, self._groups = pool, groups
        self.clear()

    def clear(self) -> None:
        """Forgets everything, and releases no page: it is for a pool that is reset too."""
        self._salts = Node(None, b"", 0)
        self._running: dict[CachedPrefix, None] = {}
        # The least recently used first. The second holds those that still have extra snapshots.
        self._idle: OrderedDict[CachedPrefix, None] = OrderedDict()
        self._with_extras: OrderedDict[CachedPrefix, None] = OrderedDict()
        self._path_pages = 0
        self.cached_bytes = 0

    def all(self) -> list[CachedPrefix]:
        """Lists every prefix, with the least recently used first."""
        return [*self._idle, *self._running]

    def lookup(self, keys: PageKeys, salt: str) -> list[Node]:
        """The nodes of the longest prefix of `keys` that is in the tree."""
        node, path = self._salts.children.get(salt.encode()), []
        for key in keys:
            if not (node := node and node.children.get(key)):
                break
            path.append(node)
        return path

    def global_length(self, path: Sequence[Node]) -> int:
        """How many nodes from the start have their global pages."""
        groups = self._groups.globals
        lacking = (n for n, node in enumerate(path) if not all(node.pages[g] for g in groups))
        return next(lacking, len(path))

    def has_snapshot(self, path: Sequence[Node], boundary: int) -> bool:
        needed = self._groups.snapshot_pages(boundary)
        return all(number < len(path) and path[number].pages[group] for group, number in needed)

    def start(self, keys: PageKeys, salt: str) -> CachedPrefix:
        """Adds a starting sequence's prefix. Its nodes cannot be evicted until `retire`."""
        prefix = CachedPrefix(self._child(self._salts, salt.encode()))
        self._running[prefix] = prefix.leaf.prefixes[prefix] = None
        self.extend(prefix, keys)
        return prefix

    def extend(self, prefix: CachedPrefix, keys: PageKeys) -> None:
        del prefix.leaf.prefixes[prefix]
        for key in keys:
            prefix.path.append(self._child(prefix.leaf, key))
        prefix.leaf.prefixes[prefix] = None
        self._path_pages += len(keys)

    def store(self, node: Node, page: Page) -> Page:
        """Gives the node's page of that group, which is `page` if it had none."""
        if (cached := node.pages[page.group]) is None:
            cached = node.pages[page.group] = self._pool.retain(page)
            self.cached_bytes += self._groups.page_bytes[page.group]
        return cached

    def pin(self, prefix: CachedPrefix, offered: Mapping[PageId, Page] | None = None) -> None:
        """Holds the local pages of the prefix's snapshots, and no others. They come from the
        tree or from `offered`; one that is in neither is left for a later call."""
        boundaries, path = prefix.end_snapshots + prefix.extra_snapshots, prefix.path
        wanted = {page for b in boundaries for page in self._groups.snapshot_pages(b)}
        for group, number in wanted - prefix.pinned:
            if offered and (group, number) in offered:
                self.store(path[number], offered[group, number])
            if number < len(path) and path[number].pages[group]:
                path[number].pins[group] += 1
                prefix.pinned.add((group, number))
        for group, number in prefix.pinned - wanted:
            path[number].pins[group] -= 1
            if not path[number].pins[group]:
                self._drop_page(path[number], group)
        prefix.pinned &= wanted

    def retire(self, prefix: CachedPrefix, length: int, replaces_from: int) -> None:
        """Makes a prefix idle, and so evictable, once its sequence has ended after `length` pages.

        It replaces the idle prefixes that end on its path from the node `replaces_from` on, such as
        a conversation's earlier turns.
        """
        prefix.end_snapshots = [b for b in prefix.end_snapshots if b <= length]
        prefix.extra_snapshots = [b for b in prefix.extra_snapshots if b <= length]
        self.pin(prefix)
        self._truncate(prefix, length)
        for node in prefix.path[replaces_from:]:
            for other in [other for other in node.prefixes if other in self._idle]:
                self._forget(other)
        del self._running[prefix]
        self._idle[prefix] = None
        if prefix.extra_snapshots:
            self._with_extras[prefix] = None
        if not prefix.pinned and not (self._groups.globals and prefix.path):
            self._forget(prefix)
        while self._path_pages > MAX_PREFIX_PAGES and len(self._idle) > 1:
            self._forget(next(iter(self._idle)))

    def adopt(
        self,
        keys: PageKeys,
        salt: str,
        pages: Mapping[PageId, Page],
        ends: list[int],
        extras: list[int],
        replaces_from: int,
    ) -> None:
        """Adds an idle prefix whose pages come from a file, with those snapshots."""
        prefix = self.start(keys, salt)
        prefix.end_snapshots, prefix.extra_snapshots = ends, extras
        for (group, number), page in pages.items():
            if group in self._groups.globals:
                self.store(prefix.path[number], page)
        self.pin(prefix, pages)
        self.retire(prefix, len(keys), replaces_from)

    def evict_until(self, enough: Callable[[], bool]) -> None:
        """Evicts pages until `enough()` is true, or until only running sequences hold any."""
        for evict_one in (self._evict_extra, self._evict_idle, self._evict_running):
            while not enough() and evict_one():
                pass

    def _evict_extra(self) -> bool:
        if prefix := next(iter(self._with_extras), None):
            del prefix.extra_snapshots[0]
            if not prefix.extra_snapshots:
                del self._with_extras[prefix]
            self.pin(prefix)
            return True
        for prefix in self._running:
            for boundary in prefix.extra_snapshots:
                # One that is yet to be computed would free nothing.
                if self._groups.locals and self.has_snapshot(prefix.path, boundary):
                    prefix.extra_snapshots.remove(boundary)
                    self.pin(prefix)
                    return True
        return False

    def _evict_idle(self) -> bool:
        if not (prefix := next(iter(self._idle), None)):
            return False
        shared = prefix.leaf.children or len(prefix.leaf.prefixes) > 1
        # The global pages go last, since a window can be replayed from them.
        if prefix.end_snapshots:
            del prefix.end_snapshots[0]
            self.pin(prefix)
        elif self._groups.globals and len(prefix.path) > 1 and not shared:
            self._truncate(prefix, len(prefix.path) - 1)
        else:
            self._forget(prefix)
        return True

    def _evict_running(self) -> bool:
        for prefix in self._running:
            if snapshots := prefix.extra_snapshots or prefix.end_snapshots:
                del snapshots[0]
                self.pin(prefix)
                return True
        # Another sequence may have left global pages further along a running one's path.
        for node in (node for prefix in self._running for node in reversed(prefix.path)):
            for group in self._groups.globals:
                if (page := node.pages[group]) and page.references == 1:
                    self._drop_page(node, group)
                    return True
        return False

    def _forget(self, prefix: CachedPrefix) -> None:
        del self._idle[prefix]
        self._with_extras.pop(prefix, None)
        prefix.end_snapshots, prefix.extra_snapshots = [], []
        self.pin(prefix)
        self._path_pages -= len(prefix.path)
        del prefix.leaf.prefixes[prefix]
        self._prune(prefix.leaf)

    def _truncate(self, prefix: CachedPrefix, length: int) -> None:
        leaf = prefix.leaf
        del leaf.prefixes[prefix]
        self._path_pages -= max(0, len(prefix.path) - length)
        del prefix.path[length:]
        prefix.leaf.prefixes[prefix] = None
        self._prune(leaf)

    def _prune(self, node: Node) -> None:
        """Removes the node and its ancestors, as far as no prefix runs through them."""
        while node.parent and not (node.children or node.prefixes):
            for group in range(len(node.pages)):
                self._drop_page(node, group)
            del node.parent.children[node.key]
            node = node.parent

    def _drop_page(self, node: Node, group: int) -> None:
        if page := node.pages[group]:
            node.pages[group] = None
            self.cached_bytes -= self._groups.page_bytes[group]
            self._pool.release(page)

    def _child(self, parent: Node, key: bytes) -> Node:
        if key not in parent.children:
            parent.children[key] = Node(parent, key, len(self._groups.shapes))
        return parent.children[key]
