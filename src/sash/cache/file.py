"""Retained pages in a safetensors file. docs/reuse.md describes the format."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sash.cache.paged import PagedCache
from sash.cache.pool import Page
from sash.cache.trail import Text, Trail, common_pages, text_of
from sash.errors import SashError

FORMAT, VERSION = "sash-cache", 1


class UnfitCache(SashError):
    """A whole file of the right model, whose keys do not suit this machine. Its note is good."""

    def __init__(self, cause: str, note: str) -> None:
        super().__init__(cause)
        self.note = note


def save(
    cache: PagedCache, path: Path, fingerprint: Mapping[str, str], note: str, only: Text | None
) -> None:
    names: dict[Page, str] = {}
    tensors: dict[str, Tensor] = {}
    trails: list[dict[str, object]] = []
    for trail in cache.trails.all:
        length = 0 if trail.salt else trail.length  # a loaded trail is open to every request
        if only is not None:
            length = min(length, common_pages(trail.text, only))
        if length:
            tokens = bytearray().join(trail.text[:length])
            tensors[f"tokens.{len(trails)}"] = torch.frombuffer(tokens, dtype=torch.int64)
            pages = [
                [
                    (n, names.setdefault(page, f"page.{len(names)}"))
                    for n, page in own.items()
                    if n < length
                ]
                for own in trail.pages
            ]
            trails.append({"pages": pages, "tips": trail.tips, "spares": trail.spares})
    tensors |= {name: cache.storage[page.kind][page.slot] for page, name in names.items()}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "fingerprint": json.dumps(fingerprint),
        "trails": json.dumps(trails),
        "note": json.dumps(note),
    }
    metadata["checksum"] = _checksum(metadata, (tensors[name] for name in sorted(tensors)))
    try:
        _write_atomically(path.resolve(), tensors, metadata)
    except (OSError, SafetensorError) as error:
        raise SashError(f"cannot save the cache to {path}: {error}") from error


class Saved:
    """An open file that has passed every check."""

    def __init__(self, path: Path, file: Any, metadata: Mapping[str, str]) -> None:
        self._path, self._file = path, file
        self._trails = json.loads(metadata["trails"])
        self.note: str = json.loads(metadata["note"])

    def add_to(self, cache: PagedCache, room: int) -> None:
        kinds = {
            name: kind
            for trail in self._trails
            for kind, own in enumerate(trail["pages"])
            for _, name in own
        }
        if (needed := sum(cache.pool.page_bytes[kind] for kind in kinds.values())) > room:
            raise UnfitCache(
                f"{self._path} needs {needed:,} bytes of cache, and kv_budget leaves {room:,}",
                self.note,
            )
        pages = {}
        for name, kind in kinds.items():
            page = pages[name] = cache.new_page(kind)
            cache.storage[kind][page.slot] = self._file.get_tensor(name)
        for index, stored in enumerate(self._trails):
            text = text_of(self._file.get_tensor(f"tokens.{index}").tolist())
            trail = Trail(text, [{} for _ in cache.kinds], stored["tips"], stored["spares"])
            cache.trails.all.append(trail)
            cache.trails.hold(trail, [[(n, pages[p]) for n, p in own] for own in stored["pages"]])
        for page in pages.values():
            cache.pool.give_back(page)


@contextmanager
def opened(path: Path, fingerprint: Mapping[str, str]) -> Iterator[Saved]:
    try:
        file = safe_open(path, framework="pt")
    except OSError as error:
        raise SashError(f"cannot read the cache file {path}: {error}") from error
    except SafetensorError as error:
        raise SashError(f"{path} is truncated or is not a Sash cache file: {error}") from error
    with file:
        yield Saved(path, file, _checked(path, file, fingerprint))


def _checked(path: Path, file: Any, fingerprint: Mapping[str, str]) -> dict[str, str]:
    metadata = dict(file.metadata() or {})
    if metadata.get("format") != FORMAT:
        raise SashError(f"{path} is not a Sash cache file")
    if (version := metadata.get("version")) != str(VERSION):
        raise SashError(
            f"{path} has the format version {version}, and this Sash reads {VERSION}; upgrade Sash"
        )
    stated = metadata.pop("checksum", None)
    if stated != _checksum(metadata, map(file.get_tensor, sorted(file.keys()))):
        raise SashError(f"{path} is corrupt: its checksum does not match")
    stored = json.loads(metadata["fingerprint"])
    for part, ours in fingerprint.items():
        if stored[part] != ours:
            cause = (
                f"{path} is from another model or setting: its {part} is {stored[part][:16]}, "
                f"and this engine's is {ours[:16]}"
            )
            if part == "kernel path":
                raise UnfitCache(cause, json.loads(metadata["note"]))
            raise SashError(cause)
    return metadata


def _checksum(metadata: Mapping[str, str], tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _write_atomically(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        partial = Path(folder, "partial")
        save_file(tensors, partial, metadata)
        partial.chmod(0o600)  # it holds the user's text
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
