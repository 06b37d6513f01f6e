"""Fill in the middle: the prompt that asks a code model for the text between two others."""

from collections.abc import Sequence
from typing import NamedTuple

from sash.errors import SashError
from sash.text.tokenizer import Tokenizer

# The markers before the prefix, the suffix and the middle.
_MARKERS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma and OLMo
    tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),  # DeepSeek
)
_FILE_MARKERS = ("<file_sep>", "<|file_sep|>", "<|file_separator|>")
_REPOSITORY_MARKERS = ("<repo_name>", "<|repo_name|>")
_OTHER_ENDS = ("<fim_pad>", "<|fim_pad|>", "<|endoftext|>")


class SourceFile(NamedTuple):
    name: str
    text: str


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.backend.get_added_tokens_decoder()
        ids = {token.content: index for index, token in added.items()}
        if (markers := next((m for m in _MARKERS if set(m) <= ids.keys()), None)) is None:
            raise SashError(
                "this model cannot fill in the middle: its vocabulary has no markers such as "
                "<fim_prefix>. Take a model for code, as StarCoder 2 or Qwen2.5-Coder"
            )
        self._tokenizer, self._markers = tokenizer, markers
        self._file, self._repository = (
            next(filter(ids.__contains__, names), "")
            for names in (_FILE_MARKERS, _REPOSITORY_MARKERS)
        )
        # A model that has finished the middle goes on with another file.
        ends = (*markers, *_FILE_MARKERS, *_REPOSITORY_MARKERS, *_OTHER_ENDS)
        self.end_tokens = frozenset(ids[name] for name in ends if name in ids)

    def prompt(
        self, prefix: str, suffix: str, files: Sequence[SourceFile], most: int | None
    ) -> list[int]:
        """`files` are context, and come first. A marker's spelling in any text stays text."""
        parts = [(self._repository, "project\n")] if files and self._repository else []
        parts += [(self._file, f"{file.name}\n{file.text}") for file in files]
        parts += [(self._file, "file\n")] if files and self._file else []
        parts += zip(self._markers, (prefix, suffix, ""), strict=True)
        tokens = self._tokenizer.encode("")  # the start token, if the model has one
        for marker, text in parts:
            spelt = range(len(marker), len(marker) + len(text))
            tokens += self._tokenizer.encode_escaped(marker + text, spelt, most)
        return tokens
