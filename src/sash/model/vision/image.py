"""An image in a prompt, and what a model asks of one. Both may cross to another process."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Image:
    block: range  # its positions in the prompt
    size: tuple[int, int]  # width and height
    pixels: bytes = field(repr=False)  # RGB, row after row
    digest: bytes  # of all that its vectors depend on, once the engine has validated its request


@dataclass(frozen=True)
class ImageFormat:
    """A token stands for a square of `token_side` pixels."""

    token_side: int
    max_tokens: int
    keeps_shape: bool  # and otherwise every image is stretched to a square
    resample: int  # one of Pillow's filters
    # The text around its tokens. Each has one control token, on the side of the image.
    opening: str
    closing: str
    placeholder: int  # the id of each of its tokens

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """The size that the model sees it at: the largest of that shape that fits its tokens."""
        side, most = self.token_side, self.max_tokens
        if not self.keeps_shape:
            return (square := math.isqrt(most) * side), square
        factor = math.sqrt(most * side**2 / (width * height))
        columns, rows = (int(factor * length / side) for length in (width, height))
        if not (columns and rows):  # a strip, which is one token thick
            length = min(max(width // height, height // width), most)
            columns, rows = (length, 1) if columns else (1, length)
        return columns * side, rows * side

    def tokens(self, size: tuple[int, int]) -> int:
        return size[0] * size[1] // self.token_side**2
