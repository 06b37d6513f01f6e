"""A model's files, from a folder or from the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
)

from sash.errors import SashError


class Source:
    """Files are fetched one by one, by name, since some mirrors cannot list a repository."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self.folder = Path(self.name).expanduser()
        self._remote = not (self.name and self.folder.is_dir())
        self._revision: str | None = None
        if self._remote:
            self.refuse_gguf()
        if self._remote and self.folder.is_file():
            raise SashError(f"{self.name} is a file; give the model's folder or its hub name")
        config = self.find("config.json")
        if config is None:
            self.refuse_gguf()
            where = "a folder, nor a model that the hub has" if self._remote else "a model's folder"
            raise SashError(f"{self.name} is not {where}: no config.json was found")
        # The snapshot's name is its commit. Later files must come from the same one.
        self.folder, self._revision = config.parent, config.parent.name

    def find(self, filename: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has none of that name."""
        if (self._revision or not self._remote) and (self.folder / filename).is_file():
            return self.folder / filename
        if not self._remote:
            return None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self._revision))
        except HFValidationError as error:
            raise SashError(f"{self.name!r} is neither a folder nor a valid hub name") from error
        except (OSError, EntryNotFoundError) as error:
            answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
            status = answer.response.status_code if isinstance(answer, HfHubHTTPError) else None
            # Offline, a model whose config is cached consists of its cached files.
            offline = status is None and isinstance(error, EntryNotFoundError)
            if status == 404 or (offline and self._revision):
                return None
            raise SashError(self._explain(filename, status, answer or error)) from error

    def refuse_gguf(self) -> None:
        if self.name.lower().endswith("gguf") or (
            not self._remote and any(self.folder.glob("*.gguf"))
        ):
            raise SashError(
                f"{self.name} is GGUF, which Sash does not read; "
                "give the original safetensors checkpoint, with quantize if it must be small"
            )

    def has(self, filename: str) -> bool:
        """Without downloading it."""
        try:
            return (self.folder / filename).is_file() or (
                self._remote and HfApi().file_exists(self.name, filename, revision=self._revision)
            )
        except Exception:  # only ever asked to word an error better
            return False

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SashError(f"cannot read {path} as JSON: {error}") from error
        if not isinstance(content, dict):
            raise SashError(f"{path} must hold a JSON object")
        return content

    def _explain(self, filename: str, status: int | None, error: BaseException) -> str:
        if isinstance(error, GatedRepoError):
            return (
                f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        if status in (401, 403):
            return (
                f"{self.name} is not a folder, and the hub refused it (HTTP {status}): it is "
                "unknown, private or gated. Check the name, and run `hf auth login` or set HF_TOKEN"
            )
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0]
        return f"cannot reach the hub for {filename} of {self.name}, which is not cached: {cause}"
