"""The grammar of a reply in Harmony, which `reply/harmony.py` describes."""

from collections.abc import Mapping

from sash.text.grammar.demands import ReplyConstraints
from sash.text.grammar.lark import OPTIONAL_SPACE, Lark, either
from sash.text.reply.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from sash.text.reply.syntax import escape

_CONTENT_TYPE = "[A-Za-z0-9_-]{1,32}"
_RECIPIENT = r" {1,2}to=functions\."


def harmony_reply(lark: Lark, demands: ReplyConstraints) -> str:
    """Returns the body of the start rule."""
    markers = map(lark.tokenizer.with_symbols, (CHANNEL, MESSAGE, CONSTRAIN, START, END))
    text = lark.rule(f"{lark.text_piece(markers)}*")
    # A model that skips these goes straight on to the next header.
    next_message = f"({_token(lark, END)}? {_token(lark, START)} / ?assistant/)?"

    # `leading` holds messages that another may follow; `endings`, those that may end the reply.
    leading = [f"{_header(lark, 'analysis')} {text}"] if demands.may_reason else []
    endings = []
    if not demands.content:
        leading.append(f"{_header(lark, 'commentary')} {text}")
    if demands.arguments:
        call = lark.rule(f"{_call(lark, demands.arguments)} {OPTIONAL_SPACE}")
        more = f"({next_message} {either([*leading, call])})*" if demands.several_calls else ""
        endings.append(f"{call} {more}")
    if not demands.call_required:
        final = _header(lark, "final")
        if demands.content:
            endings.append(f"{final} {OPTIONAL_SPACE} {demands.content} {OPTIONAL_SPACE}")
        else:
            leading.append(f"{final} {text}")
            endings.append(f"{either(leading)} {_token(lark, END)}?")
    return (f"({either(leading)} {next_message})* " if leading else "") + either(endings)


def _call(lark: Lark, arguments: Mapping[str, str]) -> str:
    """A tool call. Its recipient (`to=functions.NAME`) comes before or after the channel."""
    channels = "commentary|analysis"
    channel_last = lark.rule(f"/ /? {_channel(lark, channels)}")
    channel_first = lark.rule(_header_end(lark, ""))

    def named(rest_of_header: str) -> str:
        return either(
            f"/{escape(name)}/ {rest_of_header} {OPTIONAL_SPACE} {rule}"
            for name, rule in arguments.items()
        )

    before = f"/{_RECIPIENT}/ {named(channel_last)}"
    after = f"{_token(lark, CHANNEL)} / ?({channels}){_RECIPIENT}/ {named(channel_first)}"
    return either([before, after])


def _header(lark: Lark, channel: str) -> str:
    """gpt-oss sometimes starts a commentary header, and then names the channel that it meant."""
    false_start = f"{_token(lark, CHANNEL)} / ?commentary( to=assistant)?/"
    return lark.rule(f"({false_start})? {_channel(lark, channel)}")


def _channel(lark: Lark, names: str) -> str:
    return f"{_token(lark, CHANNEL)} {_header_end(lark, f' ?({names})')}"


def _header_end(lark: Lark, lead: str) -> str:
    """The end of a header: an optional content type, then `<|message|>`.

    The preceding text, `lead`, goes in the same lexeme, because the lexer cannot backtrack to tell
    a content type from a recipient.
    """
    plain = f"/{lead}( {_CONTENT_TYPE})? ?/"
    constrained = f"/{lead} {{0,2}}/ {_token(lark, CONSTRAIN)} / ?{_CONTENT_TYPE}/"
    return f"{either([plain, constrained])} {_token(lark, MESSAGE)}"


def _token(lark: Lark, spelling: str) -> str:
    return lark.literal(lark.tokenizer.with_symbols(spelling))
