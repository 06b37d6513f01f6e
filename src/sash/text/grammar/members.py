"""Lark for the members of an object: which keys may come, and in what order.

A grammar that fixes the order of optional keys loses data: once the model has written a later key,
an earlier one is masked, and the model writes a misspelt key or none. So if a key is optional, all
may come in any order, and a parametric rule keeps a bit for each key that was written. If all are
required, the schema's order loses nothing, and users rely on it to put reasoning first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sash.text.grammar.lark import Lark, either
from sash.text.grammar.scalars import repeated

# A rule's 64-bit parameter has this many bits to mark the keys already written. The remaining bits
# count the members that are not required.
_KEY_BITS = 56
_COUNTER = f"[{_KEY_BITS}:64]"
_MAX_COUNT = 255


@dataclass(frozen=True)
class Members:
    """Each member is a rule for a key with its value.

    `others` match keys that the schema does not name.
    """

    required: Sequence[str]
    optional: Sequence[str]
    others: Sequence[str]
    separator: str
    # Bounds on the number of members beyond the required ones.
    min_extra: int = 0
    max_extra: int | None = None

    @property
    def countable(self) -> bool:
        """Whether the bounds can be enforced."""
        if not self.optional or (self.min_extra, self.max_extra) == (0, None):
            return True
        keys = len(self.required) + len(self.optional)
        return keys <= _KEY_BITS and max(self.min_extra, self.max_extra or 0) <= _MAX_COUNT

    def rule(self, lark: Lark, any_order: bool) -> str:
        named = len(self.required) + len(self.optional)
        if named and (any_order or self.optional) and len(self.required) <= _KEY_BITS:
            return self._in_any_order(lark)
        return self._in_order(lark)

    def _in_order(self, lark: Lark) -> str:
        """Unnamed keys come last. Earlier, a named key out of order could match as unnamed."""
        separator = self.separator
        if not self.required:
            if not self.others or self.max_extra == 0:
                return ""
            other = either(self.others)
            max_more = None if self.max_extra is None else self.max_extra - 1
            more = repeated(f"{separator} {other}", max(self.min_extra - 1, 0), max_more)
            return f"({other} {more}){'' if self.min_extra else '?'}"
        first = ""
        if self.optional:  # with too many required keys to track, these may repeat
            optional = lark.rule(either(self.optional))
            first, separator = (
                f"({optional} {separator})*",
                f"({separator} {optional})* {separator}",
            )
        body = f"{first} {f' {separator} '.join(self.required)}"
        if last := [*self.optional, *self.others]:
            body += " " + repeated(
                f"{self.separator} {either(last)}", self.min_extra, self.max_extra
            )
        return body

    def _in_any_order(self, lark: Lark) -> str:
        required, optional, rest = (lark.new_name() for _ in range(3))
        tracked = [*self.required, *self.optional][:_KEY_BITS]
        untracked = [*self.optional[len(tracked) - len(self.required) :], *self.others]
        options = [
            f"{member} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(tracked)
        ]
        # This condition always holds. Without one, llguidance inlines a lone option and miscounts.
        options += [f"{member} {rest}::_ %if ge({_COUNTER}, 1)" for member in untracked]
        complete = f"is_ones([0:{len(self.required)}])" if self.required else "true"

        # A separator must lead to a member that may still come, or the reply would be stuck.
        firsts, continuations = [], [f'"" %if and({complete}, ge({_COUNTER}, {self.min_extra}))']
        if self.required:
            lark.define(f"{required}::_", "\n  | ".join(options[: len(self.required)]))
            firsts.append(f"{required}::0")
            continuations.append(f"{self.separator} {required}::_ %if not({complete})")
        if options[len(self.required) :] and self.max_extra != 0:
            lark.define(f"{optional}::_", "\n  | ".join(options[len(self.required) :]))
            firsts.append(f"{optional}::{1 << _KEY_BITS:#x}")
            room = "true" if self.max_extra is None else f"lt({_COUNTER}, {self.max_extra})"
            left = "true" if untracked else f"not(is_ones([{len(self.required)}:{len(tracked)}]))"
            continuations.append(
                f"{self.separator} {optional}::incr({_COUNTER}) %if and({room}, {left})"
            )
        if not firsts:
            return ""
        lark.define(f"{rest}::_", "\n  | ".join(continuations))
        return lark.rule(" | ".join(firsts)) + ("" if self.required or self.min_extra else "?")
