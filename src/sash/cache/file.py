"""The prefix cache in a safetensors file. docs/reuse.md describes the format."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError

from sash.cache.paged import PagedCache
from sash.cache.prefix import CachedPrefix, PageKeys, common_length, images_of, page_keys, tokens_of
from sash.errors import SashError
from sash.files.atomic import replacing
from sash.files.tensor_file import DTYPES, TensorFile, write_tensors
from sash.kernels.arrays import HostArray, dtype_of
from sash.kernels.paging import Page

FORMAT, VERSION = "sash-cache", 1
_MAX_NOTE_IN_HEADER = 1 << 24  # a chat's has its images, and a header ends at 100 MB
_IMAGE = "image."  # and a digest: the name of an image's vectors


class UnfitCache(SashError):
    """A whole file, whose keys do not suit this model or machine. Its note is good."""

    def __init__(self, cause: str, note: str) -> None:
        super().__init__(cause, note)
        self.note = note


class StaleCache(UnfitCache):
    """Its keys come from an earlier release that computed them otherwise. Its tokens are good."""

    sequences: list[list[int]]


class Origin(NamedTuple):
    """What computed an engine's keys, which a file must match."""

    fingerprint: Mapping[str, str]
    # Of a GGUF model, its lossy options. With the weights, they decide what its config should be.
    gguf_options: Sequence[str] | None


def save(cache: PagedCache, path: Path, origin: Origin, note: str, only: PageKeys | None) -> None:
    names: dict[Page, str] = {}
    tensors: dict[str, HostArray] = {}
    entries: list[dict[str, object]] = []
    for prefix in cache.prefixes.all():
        keys = [node.key for node in prefix.path[: _stored_length(cache, prefix)]]
        if only is not None:
            del keys[common_length(keys, only) :]
        if keys:
            tensors[f"tokens.{len(entries)}"] = np.array(tokens_of(keys), np.int64)
            pages = [
                [
                    (number, names.setdefault(page, f"page.{len(names)}"))
                    for number, node in enumerate(prefix.path[: len(keys)])
                    if (page := node.pages[group])
                    and (group in cache.groups.globals or (group, number) in prefix.pinned)
                ]
                for group in range(len(cache.storage))
            ]
            entries.append(
                {"pages": pages, "tips": prefix.end_snapshots, "spares": prefix.extra_snapshots}
            )
            if images := images_of(keys):
                entries[-1]["images"] = [(start, digest.hex()) for start, digest in images]
                held = cache.images.in_memory
                tensors |= {f"{_IMAGE}{d.hex()}": held[d] for _, d in images if d in held}
    tensors |= {name: cache.contents(page) for page, name in names.items()}
    if len(stored_note := json.dumps(note)) > _MAX_NOTE_IN_HEADER:
        tensors["note"], stored_note = np.frombuffer(stored_note.encode(), np.uint8), '""'
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "fingerprint": json.dumps(origin.fingerprint),
        "options": json.dumps(origin.gguf_options),
        "trails": json.dumps(entries),
        "note": stored_note,
    }
    metadata["checksum"] = _checksum(metadata, (tensors[name] for name in sorted(tensors)))
    try:
        with replacing(path) as partial:
            write_tensors(partial, tensors, metadata)
            partial.chmod(0o600)  # it holds the user's text
    except (OSError, SafetensorError) as error:
        raise SashError(f"cannot save the cache to {path}: {error}") from error


def _stored_length(cache: PagedCache, prefix: CachedPrefix) -> int:
    """How many of its pages to save. None if it is salted, since loading drops the salt."""
    if prefix.root.key:
        return 0
    if cache.groups.globals:
        return cache.prefixes.global_length(prefix.path)
    return max((number + 1 for _, number in prefix.pinned), default=0)


class CacheFile:
    """An open file that has passed every check."""

    def __init__(self, path: Path, file: TensorFile, metadata: Mapping[str, str]) -> None:
        self._path, self._file = path, file
        self._entries = json.loads(metadata["trails"])
        self.note = _note(file)

    def check_fits(self, cache: PagedCache) -> None:
        groups = {name: group for entry in self._entries for group, _, name in _pages_of(entry)}
        needed, room = (
            sum(cache.groups.page_bytes[g] for g in groups.values()),
            cache.unreserved_bytes,
        )
        if needed > room:
            raise UnfitCache(
                f"{self._path} needs {needed:,} bytes of cache, and kv_budget leaves {room:,}",
                self.note,
            )

    def add_to(self, cache: PagedCache) -> None:
        """Pages that the cache already has are not read again."""
        prefixes = cache.prefixes
        keyed = [
            (entry, page_keys(self._file.read(f"tokens.{index}").tolist(), _images_of(entry)))
            for index, entry in enumerate(self._entries)
        ]
        pages: dict[str, Page] = {}  # each with a reference, so that loading evicts none of them
        for entry, keys in keyed:
            path = prefixes.lookup(keys, "")
            for group, number, name in _pages_of(entry):
                if name not in pages and number < len(path) and (page := path[number].pages[group]):
                    pages[name] = cache.pool.retain(page)
        for group, _, name in (stored for entry in self._entries for stored in _pages_of(entry)):
            if name not in pages:
                pages[name] = cache.page_with(group, self._file.read(name))
        names = [name for name in self._file.tensors if name.startswith(_IMAGE)]
        images = {name.removeprefix(_IMAGE): self._file.read(name).copy() for name in names}
        self._file.check()
        for digest, vectors in images.items():
            cache.images.put(bytes.fromhex(digest), vectors)
        for entry, keys in keyed:
            offered = {(group, number): pages[name] for group, number, name in _pages_of(entry)}
            prefixes.adopt(keys, "", offered, entry["tips"], entry["spares"], len(keys) - 1)
        for page in pages.values():
            cache.pool.release(page)


def _note(file: TensorFile) -> str:
    stored = file.read("note").tobytes() if "note" in file.tensors else file.metadata["note"]
    return str(json.loads(stored))


def _images_of(entry: Mapping[str, Any]) -> list[tuple[int, bytes]]:
    return [(start, bytes.fromhex(digest)) for start, digest in entry.get("images", ())]


def _pages_of(entry: Mapping[str, Any]) -> list[tuple[int, int, str]]:
    """Lists an entry's pages, each as its KV group, its number and its tensor's name."""
    groups = enumerate(entry["pages"])
    return [(group, number, name) for group, pages in groups for number, name in pages]


def read(path: Path, origin: Origin) -> CacheFile:
    try:
        file = TensorFile(path)
    except OSError as error:
        raise SashError(f"cannot read the cache file {path}: {error}") from error
    except SafetensorError as error:
        raise SashError(f"{path} is truncated or is not a Sash cache file: {error}") from error
    with file:
        metadata = _checked(path, file)
        _check_origin(file, metadata, origin)
    return CacheFile(path, file, metadata)


def _checked(path: Path, file: TensorFile) -> dict[str, str]:
    metadata = dict(file.metadata)
    if metadata.get("format") != FORMAT:
        raise SashError(f"{path} is not a Sash cache file")
    if (version := metadata.get("version")) != str(VERSION):
        raise SashError(
            f"{path} has the format version {version}, and this Sash reads {VERSION}; upgrade Sash"
        )
    stated = metadata.pop("checksum", None)
    readable = all(tensor.format in DTYPES.values() for tensor in file.tensors.values())
    if not readable or stated != _checksum(metadata, map(file.read, sorted(file.tensors))):
        raise SashError(f"{path} is corrupt: its checksum does not match")
    return metadata


def _check_origin(file: TensorFile, metadata: Mapping[str, str], origin: Origin) -> None:
    stored, ours = json.loads(metadata["fingerprint"]), origin.fingerprint
    # The first release did not give the precision of inputs, which was always the dtype's.
    theirs = {"precision of inputs": stored["dtype"]} | stored
    differing = [part for part in ours if theirs.get(part) != ours[part]]
    # These differ because Sash has changed, and not because its user has changed anything.
    outdated = {part for part in differing if part not in stored}
    options = json.dumps(origin.gguf_options)
    if origin.gguf_options is not None and metadata.get("options", options) == options:
        outdated |= {"config digest"} & set(differing)
    note = _note(file)
    for part in differing:
        if part not in outdated and not (outdated and part == "kernel path"):
            cause = (
                f"{file.path} is from another model or setting: its {part} is {stored[part][:16]}, "
                f"and this engine's is {ours[part][:16]}"
            )
            raise UnfitCache(cause, note)
    if outdated:
        stale = StaleCache(f"{file.path} has keys that an earlier Sash computed otherwise", note)
        # The file has no pixels, so only the text before an image can be computed again.
        entries = json.loads(metadata["trails"])
        ends = [next((start for start, _ in _images_of(entry)), None) for entry in entries]
        tokens = (file.read(f"tokens.{index}")[:end].tolist() for index, end in enumerate(ends))
        stale.sequences = list(filter(None, tokens))
        raise stale


def _checksum(metadata: Mapping[str, str], tensors: Iterable[HostArray]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for tensor in tensors:
        digest.update(
            f"torch.{dtype_of(tensor)}{list(tensor.shape)}".encode()
        )  # as format 1 has it
        digest.update(tensor.data)
    return digest.hexdigest()
