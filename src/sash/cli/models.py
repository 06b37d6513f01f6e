"""`sash models` and `sash pull`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Option

from sash.cli import arguments, terminal
from sash.cli.flags import Given, with_flags
from sash.engine.config import EngineConfig
from sash.errors import SashError


def models(
    refused: Annotated[bool, Option("--refused", help="Say why any other cannot run.")] = False,
    as_json: arguments.AsJson = False,
) -> None:
    """List what Sash can run from the hub's cache and from Ollama's store."""
    rows, others = list[dict[str, Any]](), 0
    for name, place in sorted(_stored(), key=lambda pair: pair[0].lower()):
        try:
            rows.append({"name": name} | _described(place))
        except SashError as error:
            others += 1
            if refused:
                terminal.print_note(f"{name}: {error}")
    if as_json:
        print(json.dumps(rows))
    elif rows:
        cells = [
            [
                row["name"],
                row["kind"],
                decimal(row["bytes"]),
                row["format"],
                f"{row['window'] or '-'}",
            ]
            for row in rows
        ]
        terminal.print_table(["Name", "Kind", "Size", "Format", "Window"], cells)
    else:
        terminal.print_note("there is no model yet; `sash pull org/repo` downloads one")
    if others and not refused:
        terminal.print_note(f"{others} more cannot run; --refused says why")


@with_flags("engine", EngineConfig, only=["revision"])
def pull(model: arguments.Model, *, engine: Given) -> None:
    """Download a model ahead of time, unless Sash could not run it."""
    from sash.checkpoint.open import open_checkpoint
    from sash.engine.loading import read_any

    config = EngineConfig(model, **engine)
    read_any(config, checkpoint := open_checkpoint(model, config.revision))
    files = checkpoint.tensor_files()
    if tower := checkpoint.find_tower():
        files |= tower.files()
    size = sum(path.stat().st_size for path in files)
    checkpoint.source.mark_complete()
    terminal.console.print(f"{model} is ready: {decimal(size)} in {checkpoint.source.folder}")


def _stored() -> Iterator[tuple[str, str]]:
    """Each model's name, and another that opens it without the network."""
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    from sash.checkpoint import ollama
    from sash.checkpoint.gguf.files import models_in
    from sash.checkpoint.source import Source, holds_weights

    for name in ollama.manifests():
        yield ollama.SCHEME + name, ollama.SCHEME + name
    with suppress(CacheNotFound):
        for repository in scan_cache_dir(constants.HF_HUB_CACHE).repos:
            name, places = repository.repo_id, dict[str, str]()
            for folder in (
                Source(name).cached_snapshots() if repository.repo_type == "model" else ()
            ):
                files = {f"{name}/{file}": str(folder / file) for file in models_in(folder)}
                places = files | ({name: str(folder)} if holds_weights(folder) else {}) | places
            yield from places.items()


def _described(place: str) -> dict[str, Any]:
    from sash.checkpoint.open import open_checkpoint
    from sash.model.config import is_encoder, spec_of
    from sash.model.fit import expected_dtype

    checkpoint = open_checkpoint(place)
    spec = spec_of(checkpoint, is_encoder(checkpoint.config))
    windows = [layer.window for layer in spec.layers if not layer.window.is_global]
    weights = spec.lossy[0].removesuffix(" weights") if spec.lossy else expected_dtype(checkpoint)
    return {
        "kind": "encoder" if spec.encoder else "decoder",
        "bytes": sum(path.stat().st_size for path in checkpoint.tensor_files()),
        "format": f"GGUF {weights}" if checkpoint.header else weights,
        "window": max((window.size + window.ahead for window in windows), default=None),
    }
