"""A custom tool's own grammar, in Lark or as a regular expression, as that of a string's text.

Inside JSON's quotes the model must escape some characters, so each literal of the grammar is
rewritten to match the escaped form of what it matched. llguidance's lexer never steps back, and
so cannot end `/.+/` at the backslash of an escaped line break. A grammar without recursion
therefore becomes a single lexeme.
"""

import json
from collections.abc import Mapping
from typing import Any

import regex

from sash.errors import SashError

KEYWORD = "x-sash-grammar"  # in a string's schema: {"syntax": ..., "definition": ...}

_NEED_ESCAPES = '"\\' + "".join(map(chr, range(0x20)))
_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP]\w|x\w\w|u\w{4}|U\w{8}|.)"
_CLASS = r"(?<class>\[\^?\]?(?:\\.|(?&class)|[^\\\]])*\])"
# A piece of a regular expression's structure, or else an atom, which matches one character.
_REGEX_PART = regex.compile(
    r"(?<group>\((?:\?(?:P?<\w+>|(?<on>[a-zA-Z]*)(?:-(?<off>[a-zA-Z]+))?[:)]))?)"
    rf"|(?<structure>[)|*+?]|\{{[\d, ]+\}})|(?<anchor>[$^]|\\[Az])|{_CLASS}|{_ESCAPE}|.",
    regex.S,
)
_STRING = r'"(?:\\.|[^"\\])*"'
_LARK_PART = regex.compile(
    r"(?<inert>(?://|#).*|->\s*\w+|^[ \t]*[?!]+|%llguidance\s*\{\s*\})"
    r"|%import\s+common\s*(?<imported>\.\w+(?: *-> *\w+)?|\([^)]*\))"
    rf"|(?<low>{_STRING})\s*\.\.\s*(?<high>{_STRING})|(?<string>{_STRING})(?<flags>i?)"
    r"|/(?<regex>(?:\\.|[^/\\])+)/(?<flags>[a-z]*)|(?<ignore>%ignore)|(?<rule>\b_?[a-z][\w-]*)"
    r"|(?<extension>%\w+|<[^<>\s]+>|[~&](?!\s*\d))",
    regex.M,
)
# Those of Lark's common terminals that match a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "CPP_COMMENT": r"\/\/.*",
    "SH_COMMENT": "#.*",
    "SQL_COMMENT": "--.*",
}


def text_rule(grammar: Mapping[str, Any], escaped: bool, closer: str = "") -> str:
    """The body of a rule for text that fits the grammar, or for such text as JSON escapes it.

    `closer` is a regular expression for ordinary text that ends it, which the rule includes.
    """
    from llguidance import LLMatcher, regex_to_lark

    match grammar:
        case {"syntax": "regex", "definition": str(definition)}:
            lark = f"start: /{regex_to_lark(definition, '')}/"
        case {"syntax": "lark", "definition": str(lark)}:
            pass
        case _:
            raise SashError("a grammar needs a definition, and the syntax lark or regex")
    # Alone first, so that it cannot close the braces that it is put in.
    if error := LLMatcher.validate_grammar(lark):
        raise SashError(f"its grammar is not valid: {error.splitlines()[0][:300]}")
    rewriter = _Rewriter(escaped)
    end = f" & ~/(?s:.*){closer}(?s:.*)/) /{closer}/" if closer else ")"
    whole = f"start: WHOLE_TEXT\nWHOLE_TEXT: (RULE_START{end}\n{rewriter.lark(lark, 'RULE_')}"
    if rewriter.ignores or LLMatcher.validate_grammar(whole):
        open_ends, starts = rewriter.open_ends, rewriter.starts
        # A terminal would swallow the closer's first character, unless it is an ignored one.
        closing = (
            set()
            if rewriter.ignores
            else _needing_escapes(next(_REGEX_PART.finditer(closer or " "))[0])
        )
        if any(
            (escaped and starts - end) or (closer and end & {'"', *closing})
            for end in filter(None, open_ends)
        ):
            raise SashError(
                "its grammar has recursion or %ignore, beside a terminal whose end cannot be found "
                "in this model's strings; write it with neither"
            )
        whole = f"start: %lark {{\n{rewriter.lark(lark, '')}\n}}" + (
            f" /{closer}/" if closer else ""
        )
    return f"%lark {{\n{whole}\n}}"


class _Rewriter:
    def __init__(self, escaped: bool) -> None:
        self._escaped, self.ignores = escaped, False
        # Of the characters that need escapes: those that may start a terminal, and for each
        # terminal that ends in a repetition, those with which it may go on.
        self.starts, self.open_ends = set[str](), list[set[str]]()

    def lark(self, text: str, rule_prefix: str) -> str:
        """With a prefix, its rules become terminals."""
        return _LARK_PART.sub(lambda part: self._part(part, rule_prefix), text)

    def _part(self, part: regex.Match[str], rule_prefix: str) -> str:
        if part["extension"]:
            raise SashError(f"its grammar has {part['extension'][:40]}, which is no part of Lark")
        self.ignores |= bool(part["ignore"])
        if part["rule"] or part["ignore"]:
            return rule_prefix + part[0].upper() if rule_prefix and part["rule"] else part[0]
        if part["imported"]:
            return "\n".join(
                f"{alias or name}: {self._regex(_COMMON[name])}"
                if name in _COMMON
                else f"%import common.{name} -> {alias or name}"
                for name, alias in regex.findall(r"(\w+)(?: *-> *(\w+))?", part["imported"])
            )
        if part["low"]:
            return self._regex(f"[{_as_regex(part['low'])}-{_as_regex(part['high'])}]")
        if part["inert"]:
            return ""
        return self._regex(part["regex"] or _as_regex(part["string"]) or "()", part["flags"])

    def _regex(self, pattern: str, flags: str = "") -> str:
        is_structure = ""
        in_force, pieces, matched = [set(flags)], [f"(?{flags})" if flags else ""], list[set[str]]()
        for part in _REGEX_PART.finditer(pattern):
            if part["group"]:
                changed = (in_force[-1] | set(part["on"] or "")) - set(part["off"] or "")
                in_force[len(in_force) - part[0].endswith(")") :] = [changed]
            elif part[0] == ")":
                in_force.pop()
            if "x" in in_force[-1]:
                raise SashError("its grammar has a regular expression with the flag x")
            if is_structure := part["group"] or part["structure"]:
                pieces.append(part[0])
            elif not part["anchor"]:
                atom = (
                    (r"[\s\S]" if "s" in in_force[-1] else r"[^\n]") if part[0] == "." else part[0]
                )
                matched.append(special := _needing_escapes(atom))
                pieces.append(_escaped_atom(atom, special) if self._escaped and special else atom)
        self.starts.update(*matched[: None if "|" in pieces else 1])
        self.open_ends.append(set[str]().union(*matched) if is_structure else set())
        return f"/{''.join(pieces)}/"


def _as_regex(literal: str) -> str:
    as_json = regex.sub(r"\\(?:x(\w\w)|.)", lambda x: f"\\u00{x[1]}" if x[1] else x[0], literal)
    return "".join(f"\\x{{{ord(character):x}}}" for character in json.loads(as_json, strict=False))


def _needing_escapes(atom: str) -> set[str]:
    ours = regex.sub(r"\\(?:[xuU]\{(\w+)\}|.)", lambda x: f"\\U{x[1]:0>8}" if x[1] else x[0], atom)
    try:
        return set(regex.findall(f"(?V1){ours}", _NEED_ESCAPES))
    except regex.error as error:
        raise SashError(f"its grammar has {atom[:40]}, which is not supported") from error


def _escaped_atom(atom: str, special: set[str]) -> str:
    escapes = (json.dumps(character)[1:-1].replace("\\", "\\\\") for character in sorted(special))
    plain = "" if len(atom) == 1 else rf'[{atom}&&[^"\\\x00-\x1f]]|'
    return f"(?:{plain}(?-i:{'|'.join(escapes)}))"
