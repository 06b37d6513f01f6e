"""The constraints that a request puts on its reply."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ReplyConstraints:
    """Schemas are already compiled, and appear here as the names of Lark rules."""

    content: str | None  # None if the content is unconstrained
    arguments: Mapping[str, str]  # the rule for the arguments of each callable tool, by name
    call_required: bool = False
    several_calls: bool = True
    in_reasoning: bool = False  # whether the prompt ends inside an open reasoning block
    may_reason: bool = True
