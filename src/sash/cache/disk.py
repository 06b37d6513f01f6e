"""The prefix cache's tier on disk: an entry for each page of each KV group.

A page's key is a hash chained over the model, the salt and all tokens up to the page's end. So
finding a prefix takes no index, and processes share entries without knowing of each other.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakKeyDictionary, proxy

from sash.cache.folder import CacheFolder
from sash.cache.paged import PagedCache
from sash.cache.pool import Page
from sash.cache.prefix import CachedPrefix, PageId, PageKeys
from sash.cache.sequence import SequencePages
from sash.paging import PAGE_SIZE


class _Chain:
    """The keys of one sequence's pages."""

    def __init__(self, model: bytes, salt: bytes) -> None:
        self._hashes = [hashlib.sha256(model + salt).digest()]

    def __len__(self) -> int:
        return len(self._hashes) - 1

    def extend(self, keys: Iterable[bytes]) -> None:
        for tokens in keys:
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens).digest())

    def key(self, group: int, number: int) -> bytes:
        return hashlib.sha256(self._hashes[number + 1] + bytes([group])).digest()


@dataclass
class _Saved:
    """How much of one running sequence has gone to the folder."""

    chain: _Chain
    started: int = field(default_factory=time.time_ns)
    local_pages: set[PageId] = field(default_factory=set)


class DiskCache:
    def __init__(
        self, cache: PagedCache, folder: CacheFolder, fingerprint: Mapping[str, str]
    ) -> None:
        self._cache: PagedCache = proxy(cache)  # which holds this, and must be freed at once
        self._folder = folder
        self._model = hashlib.sha256(json.dumps(fingerprint, sort_keys=True).encode()).digest()
        self._saved: WeakKeyDictionary[CachedPrefix, _Saved] = WeakKeyDictionary()

    def save(self, sequence: SequencePages, boundaries: Iterable[int]) -> None:
        cache, groups, prefix = self._cache, self._cache.groups, sequence.prefix
        assert prefix
        if prefix not in self._saved:
            self._saved[prefix] = _Saved(_Chain(self._model, prefix.root.key))
        saved, length = self._saved[prefix], sequence.position // PAGE_SIZE
        new = range(len(saved.chain), length)
        saved.chain.extend(prefix.path[number].key for number in new)
        wanted = {page for boundary in boundaries for page in groups.checkpoint_pages(boundary)}
        local = {page for page in wanted & prefix.pinned - saved.local_pages if page[1] < length}
        saved.local_pages |= local
        for group, number in (*((g, n) for n in new for g in groups.globals), *sorted(local)):
            # A sequence's windows are evicted first, and then its global pages from the last, as
            # in memory. The steps are microseconds.
            age = number if group in groups.globals else (1 << 20) - number
            key, used = saved.chain.key(group, number), saved.started - 1000 * age
            # A page that had to be computed replaces any entry, since that may be damaged.
            reused = number < sequence.tables[group].first_write // PAGE_SIZE
            page = prefix.path[number].pages[group]
            if page and not (reused and self._folder.touch(key, used)):
                self._folder.write(key, cache.contents(page).tobytes(), used)

    def restore(self, keys: PageKeys, salt: str) -> None:
        cache, groups = self._cache, self._cache.groups
        chain, path = _Chain(self._model, salt.encode()), cache.prefixes.lookup(keys, salt)
        chain.extend(keys)
        held: dict[PageId, Page] = {}  # each with a reference, so that loading evicts none of them
        room, any_read = cache.unreserved_bytes, False

        def in_memory(group: int, number: int) -> Page | None:
            return path[number].pages[group] if number < len(path) else None

        def present(pages: list[PageId]) -> bool:
            # From the last, which is the likeliest to be missing.
            return all(
                in_memory(*at) or self._folder.prefetch(chain.key(*at)) for at in pages[::-1]
            )

        def hold(pages: list[PageId]) -> bool:
            """All of them, or none."""
            nonlocal room, any_read
            if (size := sum(groups.page_bytes[group] for group, _ in pages)) > room:
                return False
            taken = {at: cache.pool.retain(page) for at in pages if (page := in_memory(*at))}
            for at in (at for at in pages if at not in taken):
                if (data := self._folder.read(chain.key(*at), groups.page_bytes[at[0]])) is None:
                    for page in taken.values():
                        cache.pool.release(page)
                    return False
                taken[at], any_read = cache.page_with(at[0], data), True
            held.update(taken)
            room -= size
            return True

        by_number = ([(group, number) for group in groups.globals] for number in range(len(keys)))
        found = list(takewhile(present, by_number))  # all are on their way before the first is read
        shared = len(list(takewhile(hold, found)))
        # From further back, it is less work to replay the window.
        furthest = max(0, shared - cache.topology.worst_replay // PAGE_SIZE - 1)
        windows = ((b, groups.checkpoint_pages(b)) for b in range(shared, furthest, -1))
        boundary = next((b for b, pages in windows if present(pages) and hold(pages)), 0)
        if any_read:
            length = shared if groups.globals else boundary
            cache.prefixes.adopt(keys[:length], salt, held, [boundary], [], replaces_from=length)
        for page in held.values():
            cache.pool.release(page)
