"""Finds a checkpoint's vocabulary and parses it into a tokenizer of the tokenizers library.

tokenizer.json is taken as it is. transformers replaces its pre-tokenizer with that of a tokenizer
class, which is wrong for models that only borrow the class, as SmolLM2 does GPT-2's.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers

from sash.checkpoint.source import Source
from sash.errors import SashError
from sash.system.extras import require
from sash.text.split_patterns import TEKKEN
from sash.text.tokenizer_config import TokenizerConfig
from sash.text.word_marks import use_word_marks

_VOCABULARY = "tokenizer.json"
# The older forms, and the modules that convert each.
_CONVERTERS = {
    "vocab.json": ["transformers"],
    "merges.txt": ["transformers"],
    "tokenizer.model": ["transformers", "sentencepiece", "google", "google.protobuf"],
    "tekken.json": ["transformers"],
    "vocab.txt": ["transformers"],
}


def find_vocabulary(source: Source) -> Path | None:
    if path := source.find(_VOCABULARY):
        return path
    if not (older := [*filter(None, map(source.find, _CONVERTERS))]):
        return None
    name = older[0].name
    require("hf", f"{source.name} has its vocabulary only as {name}, which", _CONVERTERS[name])
    return older[0]


def read_vocabulary(path: Path, config: TokenizerConfig) -> tuple[Any, TokenizerConfig]:
    """Also returns the config, amended by what only the vocabulary shows."""
    try:
        return (_parse if path.name == _VOCABULARY else _convert)(path, config)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise SashError(f"cannot load the tokenizer from {path}: {error}") from error


def _parse(path: Path, config: TokenizerConfig) -> tuple[Any, TokenizerConfig]:
    backend: Any = Tokenizer.from_file(str(path))
    if config.tokenizer_class == "Llama":
        if backend.model.token_to_id("▁") is None:  # byte-level, under a borrowed class
            return backend, replace(config, tokenizer_class="")
        _set_leading_space(backend, config.prepend_scheme)
    if config.fix_mistral_regex and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(TEKKEN), "isolated")
    return backend, config


def _set_leading_space(backend: Any, scheme: str) -> None:
    """Older files put a space after every special token, whatever their config asks for."""
    backend.normalizer = None
    use_word_marks(backend, scheme, strips_leading_space=scheme != "never")


def _convert(path: Path, config: TokenizerConfig) -> tuple[Any, TokenizerConfig]:
    from transformers import AutoTokenizer  # imported late because it takes seconds

    # mistral-common's tokenizer, which transformers prefers if it can, has no such backend.
    loaded = AutoTokenizer.from_pretrained(
        path.parent, trust_remote_code=False, mistral_format=False
    )
    # SentencePiece names tokens of its own, and the conversion has set the added tokens' flags.
    named = {role: AddedToken(text) for role, text in loaded.special_tokens_map.items()}
    return loaded.backend_tokenizer, replace(config, named={**named, **config.named}, added=[])
