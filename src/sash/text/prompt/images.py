"""One conversation's images, on their way through its template.

An image stands in its message as a mark, a word that no text has. So it follows the text through
every rewrite, also into tool results, whose images the templates themselves would drop.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from sash.errors import SashError, prefixed_errors
from sash.files.images import open_image, resized, upright
from sash.model.vision.image import Image, ImageFormat
from sash.text.tokenizer import Tokenizer

MAX_IMAGES, MAX_TOTAL_PIXELS = 100, 1 << 30
CANNOT_SEE = (
    "this model cannot see. Sash runs the vision towers of Gemma 3 and 4, "
    "whose GGUF files need an mmproj file beside them, or given as mmproj (--mmproj)"
)
NOTE = "[An image was here. You cannot see images, so say so if it matters.]"


class ChatImages:
    """`find_format` gives None for a model that cannot see. It is called only for an image."""

    def __init__(self, find_format: Callable[[], ImageFormat | None], opens_paths: bool) -> None:
        self._find_format, self._opens_paths = find_format, opens_paths
        self._word = f"sash{secrets.token_hex(8)}image"
        self._opened: list[tuple[Any, str]] = []  # each with its place, for errors
        self._pixels, self._order = 0, list[int]()

    @cached_property
    def _format(self) -> ImageFormat | str:
        """Or else why the model cannot see. The next request asks again after a failure."""
        try:
            return self._find_format() or CANNOT_SEE
        except SashError as error:
            return f"the model's vision tower cannot be opened: {error}"

    def text_for(self, source: object, where: str, is_question: bool) -> str:
        """A mark, or else a note. `is_question` says that it is in the user's latest message."""
        if isinstance(self._format, str):
            if is_question:
                raise SashError(f"{where} has an image, but {self._format}")
            return NOTE
        if len(self._opened) == MAX_IMAGES:
            raise SashError(f"the conversation has more than {MAX_IMAGES} images")
        with prefixed_errors(f"in {where}, "):
            self._opened.append((image := open_image(source, self._opens_paths), where))
        self._pixels += image.width * image.height
        if self._pixels > MAX_TOTAL_PIXELS:
            raise SashError(f"the images have more than {MAX_TOTAL_PIXELS:,} pixels in all")
        return f"{self._word}{len(self._opened) - 1}x"

    def tightened(self, content: str) -> str:
        """With no white space beside a mark, as Gemma's templates trim each part of a message."""
        if not self._opened or len(pieces := re.split(f"({self._word}[0-9]+x)", content)) == 1:
            return content
        return "".join(map(str.strip, pieces))

    def framed(self, prompt: str) -> str:
        """Replaces each mark with the text that the model has around an image."""
        if not self._opened or isinstance(format := self._format, str):
            return prompt
        pieces = re.split(f"{self._word}([0-9]+)x", prompt)
        self._order = list(map(int, pieces[1::2]))
        if sorted(self._order) != list(range(len(self._opened))):
            raise SashError("this model's chat template would leave out an image, or repeat one")
        return (format.opening + format.closing).join(pieces[::2])

    def placed(self, tokens: list[int], tokenizer: Tokenizer) -> tuple[list[int], Sequence[Image]]:
        """Decodes the images, and puts their tokens into the frames."""
        if not self._opened or isinstance(format := self._format, str):
            return tokens, ()
        spellings = format.opening.strip(), format.closing.strip()
        frame = tuple(map(tokenizer.backend.token_to_id, spellings))
        gaps = [at for at, pair in enumerate(pairwise(tokens), 1) if pair == frame]
        if len(gaps) != len(self._order):
            raise SashError(f"images need {' and '.join(spellings)} to be special tokens")
        filled, images = tokens[: gaps[0]], []
        for index, gap in zip(self._order, pairwise([*gaps, len(tokens)]), strict=True):
            # It lets go of each, or all would stay in memory at their full size.
            (opened, where), self._opened[index] = self._opened[index], (None, "")
            with prefixed_errors(f"in {where}, "):
                opened = upright(opened)
            pixels = resized(opened, size := format.size_for(*opened.size), format.resample)
            block = range(len(filled), len(filled) + format.tokens(size))
            digest = hashlib.sha256(repr(size).encode() + pixels).digest()
            images.append(Image(block, size, pixels, digest))
            filled += [format.placeholder] * len(block) + tokens[slice(*gap)]
        return filled, images
