"""A model's files, from a folder or from the Hugging Face hub."""

import json
import logging
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # its parts load on first use, and its client takes 0.2 s
from huggingface_hub import constants

from sash.errors import SashError

CONFIG = "config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"

_LAST_COMPLETE_REF = "sash-main"  # a ref in the hub's cache
_HUB_TIMEOUT_SECONDS = 1.0  # for a model whose weights are already cached
# Mirrors advise a timeout of decades, which overflows in the HTTP client. Ten days serve as well.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 10 * 24 * 3600)

_log = logging.getLogger(__name__)


class Source:
    """Files are fetched one by one, by name, since some mirrors cannot list a repository.

    Only a 404 means that a file is absent. That is recorded in the hub's cache, so a model that was
    loaded once works offline. Another program may have cached the weights without recording absent
    files. Then the hub is asked with a short timeout; if it does not answer, only the cached files
    are used.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = Path(self.name).expanduser()
        self.is_remote = not (self.name and os.path.isdir(self.folder))  # noqa: PTH112 (any text)
        self._hub_is_down, self._revision, self._commit = False, revision, ""
        if revision is not None and not (self.is_remote and revision and isinstance(revision, str)):
            raise SashError("revision must be a branch, tag or commit, of a model on the hub")
        self._cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))
        if self.is_remote:
            self.folder = self._cache / "snapshots"  # no file is here, until a commit is chosen

    def cached_snapshots(self) -> list[Path]:
        """Those that may be used without asking the hub.

        It reads the cache by its documented layout, so as not to import the client.
        """
        snapshots = []
        for ref in ("main", _LAST_COMPLETE_REF) if self.is_remote and not self._revision else ():
            with suppress(OSError, ValueError):
                snapshots.append(
                    self._cache / "snapshots" / (self._cache / "refs" / ref).read_text()
                )
        return snapshots

    def use_snapshot(self, folder: Path) -> None:
        """Its name is its commit. Later files must come from the same one."""
        self.folder, self._commit = folder, folder.name

    def use_snapshot_with_config(self) -> None:
        """Takes a cached one if there is any, and first one that has its weights."""
        cached = [folder for folder in self.cached_snapshots() if (folder / CONFIG).is_file()]
        if cached:
            self.use_snapshot(next(filter(holds_weights, cached), cached[0]))
        elif self.is_remote and (config := self._fetch(CONFIG, self._revision)):
            self.use_snapshot(config.parent)
        elif not (self.folder / CONFIG).is_file():
            where = (
                "a folder, nor a model that the hub has" if self.is_remote else "a model's folder"
            )
            at = f" at the revision {self._revision}" if self._revision else ""
            raise SashError(f"{self.name} is not {where}{at}: no config.json was found")

    def size_of(self, filename: str) -> int | None:
        """Asks the hub, and then keeps to the commit that it names. None if the file is absent."""
        with self._asking_for(filename):
            url, timeout = self._url(filename), constants.HF_HUB_ETAG_TIMEOUT
            found = hub.get_hf_file_metadata(url, timeout=timeout)
            if not re.fullmatch(r"\w+", found.commit_hash or ""):
                raise OSError("it names no commit")
            self.use_snapshot(self._cache / "snapshots" / (self._commit or str(found.commit_hash)))
            return found.size
        return None

    def stream(self, filename: str) -> Generator[bytes, None, None]:
        """A file on the hub, for as long as the caller reads."""
        url, headers = self._url(filename), hub.utils.build_hf_headers()  # type: ignore[attr-defined]
        with (
            self._asking_for(filename),
            hub.get_session().stream(
                "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as reply,
        ):
            hub.hf_raise_for_status(reply)
            yield from reply.iter_bytes()

    def listing(self) -> list[str] | None:
        """The files on the hub, or None if it does not list them, for whatever cause."""
        with suppress(Exception):
            return hub.HfApi().list_repo_files(self.name, revision=self._revision)
        return None

    def find(self, filename: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has none of that name."""
        if (self.folder / filename).is_file():
            return self.folder / filename
        if not self.is_remote or self.is_absent(filename, self._commit):
            return None
        if self._has_weights and not self._hub_confirms(filename):
            return None
        if (path := self._fetch(filename, self._commit)) is None:
            self.mark_absent(filename)
        return path

    def require_known(self, filename: str) -> None:
        """Refuses to go on if only the hub could say whether there is such a file, and is down."""
        if (
            not (self.find(filename) or self.is_absent(filename, self._commit))
            and self._hub_is_down
        ):
            raise SashError(
                f"cannot reach the hub for {filename} of {self.name}, which is not cached"
            )

    def mark_complete(self) -> None:
        """Records that this commit is fully downloaded.

        If `main` later moves to a commit that is only partly cached, this one is still used.
        """
        if self.is_remote and self._revision in (None, "main"):
            with suppress(OSError):  # a shared cache may be read-only
                (self._cache / "refs").mkdir(exist_ok=True)
                # A download by commit, as of a GGUF file, does not move the client's own ref.
                for ref in {_LAST_COMPLETE_REF, self._revision or _LAST_COMPLETE_REF}:
                    (self._cache / "refs" / ref).write_text(self._commit)

    @cached_property
    def _has_weights(self) -> bool:
        """Whether the weights were already cached. Sash fetches them after all other files."""
        return holds_weights(self.folder)

    def _hub_confirms(self, filename: str) -> bool:
        """Whether the hub has the file.

        Tries once, where a download would retry for many seconds.
        """
        if self._hub_is_down:
            return False
        try:
            hub.get_hf_file_metadata(self._url(filename), timeout=_HUB_TIMEOUT_SECONDS)
        except Exception as error:  # the HTTP client has errors of its own
            if _status(error) == 404:
                self.mark_absent(filename)
                return False
            self._hub_is_down = True
            if not isinstance(error, hub.errors.OfflineModeIsEnabled):
                _log.warning("%s runs from its cached files; the hub: %s", self.name, _cause(error))
        return not self._hub_is_down

    def _url(self, filename: str) -> str:
        return hub.hf_hub_url(self.name, filename, revision=self._commit or self._revision)

    def _fetch(self, filename: str, revision: str | None) -> Path | None:
        with self._asking_for(filename):
            return Path(hub.hf_hub_download(self.name, filename, revision=revision))
        return None

    @contextmanager
    def _asking_for(self, filename: str) -> Iterator[None]:
        """Explains a failure. A 404 only ends the block."""
        try:
            yield
        except hub.errors.HFValidationError as error:
            raise SashError(f"{self.name!r} is neither a folder nor a valid hub name") from error
        except Exception as error:  # the HTTP client has errors of its own
            if _status(error) != 404:
                raise SashError(self._explain(filename, error)) from error

    def is_absent(self, filename: str, commit: str) -> bool:
        """Whether the cache records that the hub has no such file.

        huggingface_hub writes that marker only if the 404 response names the commit.
        """
        return (self._cache / ".no_exist" / commit / filename).is_file()

    def mark_absent(self, filename: str) -> None:
        marker = self._cache / ".no_exist" / self._commit / filename
        with suppress(OSError):  # a shared cache may be read-only
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def has(self, filename: str) -> bool:
        """Whether the model has the file, checked without downloading it."""
        try:
            is_here = (self.folder / filename).is_file()
            return is_here or (self.is_remote and self.size_of(filename) is not None)
        except SashError:  # the result only improves an error message
            return False

    def read_json(self, filename: str, kind: type = dict) -> Any:
        """None if there is no such file."""
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SashError(f"cannot read {path} as JSON: {error}") from error
        if not isinstance(content, kind):
            raise SashError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}")
        return content

    def _explain(self, filename: str, error: Exception) -> str:
        if isinstance(error, hub.errors.GatedRepoError):
            return (
                f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        if (status := _status(error)) in (401, 403):
            return (
                f"{self.name} is not a folder, and the hub refused it (HTTP {status}): it is "
                "unknown, private or gated. Check the name, and run `hf auth login` or set HF_TOKEN"
            )
        return (
            f"cannot reach the hub for {filename} of {self.name}, which is not cached: "
            f"{_cause(error)}"
        )


def holds_weights(folder: Path) -> bool:
    if (folder / WEIGHTS).is_file():
        return True
    try:
        shards = json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values()
        return all((folder / name).is_file() for name in set(shards))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False  # if the index is damaged, reading the checkpoint says so


def _status(error: Exception) -> int | None:
    answer = error if isinstance(error, hub.errors.HfHubHTTPError) else error.__cause__
    return answer.response.status_code if isinstance(answer, hub.errors.HfHubHTTPError) else None


def _cause(error: Exception) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    return str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
