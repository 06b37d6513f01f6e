"""From a model's name to its checkpoint."""

import os
import re
from urllib.parse import unquote

from sash.checkpoint import ollama
from sash.checkpoint.gguf.checkpoint import GgufCheckpoint
from sash.checkpoint.gguf.files import find_gguf
from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.safetensors import SafetensorsCheckpoint
from sash.checkpoint.source import Source
from sash.errors import SashError

_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<repository>[^/?#:]+/[^/?#:]+)"
    r"(?::latest|(?P<tag>:[\w.-]+)|/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?P<file>/[^?#]*)?)?"
    r"/?(?:[?#].*)?"
)


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    name = os.fspath(model)
    if not os.path.exists(name):  # noqa: PTH110 (any text)
        if name.startswith(ollama.SCHEME) and revision is None:
            return ollama.open_ollama(name.removeprefix(ollama.SCHEME))
        _hint_at_ollama(name)
        name, revision = _without_url(name, revision)
    if found := find_gguf(name, revision):
        return GgufCheckpoint(name, *found)
    return SafetensorsCheckpoint(Source(name, revision))


def _hint_at_ollama(name: str) -> None:
    """Its names have no owner, and every repository of GGUF files on the hub has one."""
    stem, colon, _ = name.partition(":")
    is_bare = re.fullmatch(r"\w[\w.:-]*", name) and not os.path.isdir(stem)  # noqa: PTH112
    if is_bare and name.startswith(ollama.SCHEME):
        raise SashError("revision is for a model on the hub, and this one is in Ollama's store")
    if is_bare and (colon or ollama.find_manifest(name)):
        raise SashError(
            f"{name} looks like a name of Ollama's. For the model in its store, give "
            f"{ollama.SCHEME}{name}; `sash models` lists those"
        )


def _without_url(name: str, revision: str | None) -> tuple[str, str | None]:
    """A link to a page of a repository names the model, and one to a GGUF file names that."""
    if not (url := _HUB_URL.fullmatch(name)):
        return name, revision
    file, linked = unquote(url["file"] or ""), unquote(url["revision"] or "main")
    name = url["repository"] + (url["tag"] or (file if file.lower().endswith(".gguf") else ""))
    return name, revision or (None if linked == "main" else linked)
