"""The grammar of a reply in Harmony, which `reply/harmony.py` describes."""

from sash.text.grammar.demands import Demands
from sash.text.grammar.lark import OPTIONAL_SPACE, Lark, either
from sash.text.reply.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from sash.text.reply.syntax import escape

_CONTENT_TYPE = "[A-Za-z0-9_-]{1,32}"


def harmony_reply(lark: Lark, demands: Demands) -> str:
    """The body of a start rule."""
    markers = map(lark.tokenizer.with_symbols, (CHANNEL, MESSAGE, CONSTRAIN, START, END))
    text = lark.rule(f"{lark.text_piece(markers)}*")
    another = f"{_token(lark, END)} {_token(lark, START)} / ?assistant/"

    # The messages that another may follow, and those that may end the reply.
    leading = [f"{_header(lark, 'analysis')} {text}"] if demands.may_reason else []
    endings = []
    if not demands.content:
        leading.append(f"{_header(lark, 'commentary')} {text}")
    if demands.arguments:
        calls = (
            f"{_header(lark, 'commentary|analysis', name)} {OPTIONAL_SPACE} {arguments}"
            for name, arguments in demands.arguments.items()
        )
        call = lark.rule(f"{either(calls)} {OPTIONAL_SPACE}")
        more = f"({another} {either([*leading, call])})*" if demands.several_calls else ""
        endings.append(f"{call} {more}")
    if not demands.call_required:
        final = _header(lark, "final")
        if demands.content:
            endings.append(f"{final} {OPTIONAL_SPACE} {demands.content} {OPTIONAL_SPACE}")
        else:
            leading.append(f"{final} {text}")
            endings.append(f"{either(leading)} {_token(lark, END)}?")
    return (f"({either(leading)} {another})* " if leading else "") + either(endings)


def _header(lark: Lark, channels: str, tool: str = "") -> str:
    """All text between two control tokens is one lexeme, since the lexer cannot go back."""
    channel, name = _token(lark, CHANNEL), f" ?({channels})"
    # Each is what comes before the channel's token, and a pattern for the text after that.
    if tool:
        recipient = rf" {{0,2}}to=functions\.{escape(tool)}"
        layouts = [(f"/{recipient} ?/", name), ("", name + recipient)]
    else:  # gpt-oss sometimes starts a commentary header and then names the channel it meant
        layouts = [(f"({channel} / ?commentary( to=assistant)?/)?", name)]
    alternatives = []
    for before, after in layouts:
        alternatives += [
            f"{before} {channel} /{after}( {_CONTENT_TYPE})? ?/",
            f"{before} {channel} /{after} {{0,2}}/ {_token(lark, CONSTRAIN)} / ?{_CONTENT_TYPE}/",
        ]
    return lark.rule(f"{either(alternatives)} {_token(lark, MESSAGE)}")


def _token(lark: Lark, spelling: str) -> str:
    return lark.literal(lark.tokenizer.with_symbols(spelling))
