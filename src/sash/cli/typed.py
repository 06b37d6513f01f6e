"""The messages of `sash chat`: edited at a terminal, or else one a line."""

import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def messages() -> Iterator[Iterator[str]]:
    """Inside the block, what is typed or pasted while no prompt is shown waits whole for the next.

    Left to itself, a terminal would cut long lines, and not mark where a paste starts and ends.
    """
    screen = next((file for file in (sys.stdout, sys.stderr) if file.isatty()), None)
    if not (screen and sys.stdin.isatty()):
        yield filter(str.strip, _lines())
        return
    modes = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        _mark_pastes(screen, True)
        yield filter(str.strip, _edited(screen))
    finally:
        _mark_pastes(screen, False)
        termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)


def _mark_pastes(screen: TextIO, on: bool) -> None:
    print("\x1b[?2004h" if on else "\x1b[?2004l", end="", file=screen, flush=True)


def _edited(screen: TextIO) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        output=create_output(screen),
    )
    while True:
        try:
            message = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        _mark_pastes(screen, True)  # which the prompt turns off as it ends
        yield message


def _lines() -> Iterator[str]:
    with open(
        sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False
    ) as lines:
        yield from (line.removesuffix("\n") for line in lines)
