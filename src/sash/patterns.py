"""The sparse patterns that are wider than one window. `kernels/bands.py` cuts each into bands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sash.errors import SashError, whole_number
from sash.window import UNBOUNDED, Pattern, Window

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Longformer(Pattern):
    """A window, and global tokens that see all and are seen by all (Beltagy et al. 2020)."""

    window: Window
    global_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.window, Window) or self.window.first:
            raise SashError(
                "Longformer takes a Window without first, such as Window(257, ahead=256), "
                f"not {self.window!r}"
            )
        if not isinstance(self.global_tokens, list | tuple | range):
            raise SashError("global_tokens must be a list of positions")
        tokens = {whole_number("a global token", token, 0) for token in self.global_tokens}
        object.__setattr__(self, "global_tokens", tuple(sorted(tokens)))

    def is_global(self, positions: Tensor) -> Tensor:
        return (positions[..., None] == positions.new_tensor(self.global_tokens)).any(dim=-1)

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.window.sees(queries, keys) | self.is_global(queries) | self.is_global(keys)


@dataclass(frozen=True)
class Chunked(Pattern):
    """Causal within blocks of `size` positions, and blind outside them, as in Llama 4."""

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", min(whole_number("size", self.size, 1), UNBOUNDED))

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (keys <= queries) & (keys // self.size == queries // self.size)


@dataclass(frozen=True)
class Strided(Pattern):
    """The `stride` keys before the query's own, and every `stride`-th (Child et al. 2019)."""

    stride: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "stride", min(whole_number("stride", self.stride, 1), UNBOUNDED))

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        distance = queries - keys
        return (distance >= 0) & ((distance <= self.stride) | (distance % self.stride == 0))


@dataclass(frozen=True)
class Fixed(Pattern):
    """Its own block of `stride`, and the last `summary` keys of each earlier one (Child et al.)."""

    stride: int
    summary: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "stride", min(whole_number("stride", self.stride, 1), UNBOUNDED))
        if whole_number("summary", self.summary, 1) > self.stride:
            raise SashError(f"summary is {self.summary}, and a block has only {self.stride} keys")

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        summarises = keys % self.stride >= self.stride - self.summary
        return (keys <= queries) & (summarises | (keys // self.stride == queries // self.stride))
