"""SentencePiece's spelling of spaces, as "▁", with bytes for what the vocabulary lacks."""

from typing import Any

from tokenizers import decoders, pre_tokenizers


def use_word_marks(backend: Any, prepend_scheme: str, strips_leading_space: bool) -> None:
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] if strips_leading_space else []
    backend.decoder = decoders.Sequence([*steps, *strip])
