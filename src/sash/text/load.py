"""Loads a checkpoint's tokenizer in two steps: finding its files, and parsing the vocabulary."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sash.checkpoint.gguf.metadata import Metadata
from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.source import Source
from sash.errors import SashError, prefixed_errors
from sash.text import gguf
from sash.text.template_files import chosen_template, find_templates
from sash.text.tokenizer import Tokenizer
from sash.text.tokenizer_config import read_tokenizer_config
from sash.text.vocabulary import find_vocabulary, read_vocabulary

# Gives the tokenizers library's tokenizer, and the named tokens by role.
Vocabulary = Callable[[], tuple[Any, dict[str, str]]]


@dataclass(frozen=True)
class FoundTokenizer:
    vocabulary: Vocabulary
    templates: dict[str, str]

    def load(self) -> Tokenizer:
        """The slow step, which needs no network. It holds the GIL."""
        return Tokenizer(*self.vocabulary(), self.templates)


def find_tokenizer(
    checkpoint: Checkpoint, chat_template: str | os.PathLike[str] | None = None
) -> FoundTokenizer | None:
    """Downloads and checks all but the vocabulary's content. None if the model has no tokenizer.

    `chat_template` is Jinja source, the path of a Jinja file, or the name of one of the
    checkpoint's templates.
    """
    source = checkpoint.source
    if checkpoint.header is None:
        found = _in_files(source)
    else:
        with prefixed_errors(f"in {checkpoint.name}, "):
            found = _in_metadata(checkpoint.header.metadata)
    if chat_template is None:
        return found
    if found is None:
        raise SashError(f"chat_template needs a tokenizer, and {checkpoint.name} has none")
    chosen = chosen_template(chat_template, found.templates, source)
    return FoundTokenizer(found.vocabulary, {"default": chosen})


def _in_files(source: Source) -> FoundTokenizer | None:
    if (path := find_vocabulary(source)) is None:
        return None
    stored = source.read_json("tokenizer_config.json") or {}
    stated = read_tokenizer_config(source, stored)

    def vocabulary() -> tuple[Any, dict[str, str]]:
        backend, config = read_vocabulary(path, stated)
        return backend, config.add_tokens(backend)

    return FoundTokenizer(vocabulary, find_templates(source, stored))


def _in_metadata(metadata: Metadata) -> FoundTokenizer | None:
    vocabulary = gguf.find_vocabulary(metadata)
    return FoundTokenizer(vocabulary, gguf.find_templates(metadata)) if vocabulary else None
