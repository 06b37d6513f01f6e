"""What a request asks of its reply, in a grammar's terms."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Demands:
    """Values are given as the names of rules."""

    content: str | None  # None if it is free
    arguments: Mapping[str, str]  # for each tool that may be called
    call_required: bool = False
    several_calls: bool = True
    in_reasoning: bool = False  # whether the prompt has opened it
    may_reason: bool = True
