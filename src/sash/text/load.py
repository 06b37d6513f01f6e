"""Loads a checkpoint's tokenizer in two steps: finding its files, and parsing the vocabulary."""

import os
from dataclasses import dataclass
from pathlib import Path

from sash.checkpoint.interface import Checkpoint
from sash.errors import SashError
from sash.text.template_files import chosen_template, find_templates
from sash.text.tokenizer import Tokenizer
from sash.text.tokenizer_config import TokenizerConfig, read_tokenizer_config
from sash.text.vocabulary import find_vocabulary, read_vocabulary


@dataclass(frozen=True)
class TokenizerFiles:
    vocabulary: Path
    config: TokenizerConfig
    templates: dict[str, str]

    def load(self) -> Tokenizer:
        """The slow step, which needs no network. Parsing holds the GIL."""
        backend, config = read_vocabulary(self.vocabulary, self.config)
        return Tokenizer(backend, config.add_tokens(backend), self.templates)


def find_tokenizer(
    checkpoint: Checkpoint, chat_template: str | os.PathLike[str] | None = None
) -> TokenizerFiles | None:
    """Downloads and checks all but the vocabulary's content. None if the model has no tokenizer.

    `chat_template` is Jinja source, the path of a Jinja file, or the name of one of the
    checkpoint's templates.
    """
    source = checkpoint.source
    if checkpoint.header or (vocabulary := find_vocabulary(source)) is None:
        if chat_template is not None:
            raise SashError(f"chat_template needs a tokenizer, and {source.name} has none")
        return None
    stored = source.read_json("tokenizer_config.json") or {}
    config, templates = read_tokenizer_config(source, stored), find_templates(source, stored)
    if chat_template is not None:
        templates = {"default": chosen_template(chat_template, templates, source)}
    return TokenizerFiles(vocabulary, config, templates)
