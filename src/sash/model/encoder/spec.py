"""What an encoder has that a decoder lacks, and the form of its texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Function = Literal["identity", "gelu", "relu", "sigmoid", "silu", "tanh", "normalize"]


@dataclass(frozen=True)
class Dense:
    name: str
    outputs: int
    file: Path | None = field(default=None, repr=False)  # None for the model's own weights


@dataclass(frozen=True)
class LayerNorm:
    name: str
    epsilon: float
    file: Path | None = field(default=None, repr=False)


@dataclass(frozen=True)
class HeadSpec:
    """From a text's rows to its vector or its score: the poolings side by side, then the stages.

    A stage that is a number keeps only so many dimensions.
    """

    poolings: tuple[Pooling, ...] = ("mean",)
    stages: tuple[Dense | LayerNorm | Function | int, ...] = ()
    reranks: bool = False
    pools_prompt: bool = True
    global_tokens: tuple[int, ...] = ()  # Longformer's, in every text

    def size(self, row_size: int) -> int:
        """That of a vector."""
        size = row_size * len(self.poolings)
        for stage in self.stages:
            size = stage.outputs if isinstance(stage, Dense) else size
            size = min(size, stage) if isinstance(stage, int) else size
        return size


@dataclass(frozen=True)
class EncoderSpec:
    token_types: int = 0  # the rows of their table
    padding: int | None = None  # a token id, after which RoBERTa's positions start
    output_size: int | None = None  # of a last projection
    classifier: HeadSpec | None = None  # if the model has one, with a single label


@dataclass(frozen=True)
class TextRules:
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    limit: int | None = None  # in tokens
    lowercase: bool = False
    templated: bool = False  # a text goes through the chat template


class Encoded(NamedTuple):
    tokens: Sequence[int]
    second_type: int = 0  # how many of its last tokens have the type 1
    pooled_from: int = 0  # its first row that counts
