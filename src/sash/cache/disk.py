"""The prefix cache's tier on disk: an entry for each page of each KV group.

A page's key is a hash chained over the model, the salt and all tokens up to the page's end. So
finding a prefix takes no index, and processes share entries without knowing of each other.
"""

import hashlib
import json
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, proxy

from sash.cache.folder import CacheFolder
from sash.cache.paged import PagedCache
from sash.cache.prefix import CachedPrefix, PageId, PageKeys
from sash.cache.sequence import SequencePages
from sash.kernels.paging import PAGE_SIZE, Page

# A prefix is read in rounds of this size. Copying one into the cache delays a step by milliseconds.
_ROUND_BYTES = 32 << 20
_MAX_SETBACKS = 3
_WAIT_SECONDS = 0.01  # the most that an idle engine's next request waits for another's read


class _Chain:
    """The hashes under which one sequence's pages are stored."""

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
        cache.images.disk = folder, self._model
        self._saved: WeakKeyDictionary[CachedPrefix, _Saved] = WeakKeyDictionary()
        self._restoring: WeakKeyDictionary[object, Iterator[None]] = WeakKeyDictionary()

    def save(self, sequence: SequencePages, boundaries: Iterable[int]) -> None:
        cache, groups, prefix = self._cache, self._cache.groups, sequence.prefix
        assert prefix
        if prefix not in self._saved:
            self._saved[prefix] = _Saved(_Chain(self._model, prefix.root.key))
        saved, length = self._saved[prefix], sequence.position // PAGE_SIZE
        new = range(len(saved.chain), length)
        saved.chain.extend(prefix.path[number].key for number in new)
        wanted = {page for boundary in boundaries for page in groups.snapshot_pages(boundary)}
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

    def restore(self, owner: object, keys: PageKeys, salt: str) -> bool:
        """Other threads read the pages, and each call adds those that have arrived."""
        if owner not in self._restoring:
            self._restoring[owner] = self._restore(list(keys), salt)
        for _ in self._restoring[owner]:
            return False
        del self._restoring[owner]
        return True

    def wait(self) -> None:
        unfinished = [read for read in self._folder.reads.values() if not read.done()]
        wait(unfinished, _WAIT_SECONDS, FIRST_COMPLETED)

    def _restore(self, keys: PageKeys, salt: str) -> Iterator[None]:
        """Yields while it waits. It holds no page meanwhile, so the cache may change in any way."""
        cache, groups = self._cache, self._cache.groups
        chain = _Chain(self._model, salt.encode())
        chain.extend(keys)
        yield from self._load(chain, keys, salt, boundary=0)
        shared = len(keys)
        if groups.globals:
            shared = cache.prefixes.global_length(cache.prefixes.lookup(keys, salt))
        # From further back, it is less work to replay the window.
        furthest = max(0, shared - cache.topology.worst_replay // PAGE_SIZE - 1)
        path = cache.prefixes.lookup(keys, salt)
        for boundary in range(shared, furthest, -1):
            # From the last, which is the likeliest to be missing.
            if all(
                (number < len(path) and path[number].pages[group])
                or self._folder.has(chain.key(group, number))
                for group, number in groups.snapshot_pages(boundary)[::-1]
            ):
                if (yield from self._load(chain, keys[:shared], salt, boundary)):
                    return
                path = cache.prefixes.lookup(keys, salt)

    def _load(
        self, chain: _Chain, keys: PageKeys, salt: str, boundary: int
    ) -> Generator[None, None, bool]:
        """Brings in the global pages as far as they go, and then that snapshot's window.

        Gives whether it found them all.
        """
        cache, groups = self._cache, self._cache.groups
        wanted = [(group, number) for number in range(len(keys)) for group in groups.globals]
        wanted += groups.snapshot_pages(boundary)
        reached, length, setbacks = 0, None, 0
        while True:
            held = self._in_memory(keys, salt, wanted)
            missing = [index for index, at in enumerate(wanted) if at not in held]
            if not missing:
                return True
            first = chain.key(*wanted[missing[0]])
            setbacks += missing[0] < reached  # what an earlier round added was evicted meanwhile
            if setbacks > _MAX_SETBACKS or not self._folder.has(first):
                return False
            count = max(1, _ROUND_BYTES // max(groups.page_bytes))
            pages = [wanted[index] for index in missing[:count]]
            entries = tuple((chain.key(*at), groups.page_bytes[at[0]]) for at in pages)
            while not (read := self._folder.fetch(entries)).done():
                yield
            if not (payloads := dict(zip(pages, read.result(), strict=False))):
                return False
            reached = missing[len(payloads) - 1] + 1
            held = self._in_memory(keys, salt, wanted[:reached])
            if (
                sum(groups.page_bytes[group] for group, _ in wanted[:reached])
                > cache.unreserved_bytes
            ):
                return False
            # With a reference to each, so that making room evicts none of them.
            held = {at: cache.pool.retain(page) for at, page in held.items()}
            held |= {at: cache.page_with(at[0], x) for at, x in payloads.items() if at not in held}
            # It replaces the part that the last round added.
            earlier, length = length, 1 + max(number for _, number in held)
            replaces_from = length if earlier is None else earlier - 1
            cache.prefixes.adopt(
                keys[:length], salt, held, [min(boundary, length)], [], replaces_from
            )
            for page in held.values():
                cache.pool.release(page)

    def _in_memory(self, keys: PageKeys, salt: str, pages: list[PageId]) -> dict[PageId, Page]:
        path = self._cache.prefixes.lookup(keys, salt)
        found = ((at, path[at[1]].pages[at[0]]) for at in pages if at[1] < len(path))
        return {at: page for at, page in found if page}
