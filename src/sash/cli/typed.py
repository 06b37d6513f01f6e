"""The messages of `sash chat`: edited at a terminal, or else one a line."""

import sys
from collections.abc import Collection, Iterator


def messages(commands: Collection[str]) -> Iterator[str]:
    at_terminal = sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty())
    return filter(str.strip, _edited(commands) if at_terminal else _lines())


def _edited(commands: Collection[str]) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    @keys.add("c-j")
    def send(event: KeyPressEvent) -> None:
        # A terminal marks a paste only while the prompt is shown. Text that was pasted earlier is
        # known by the characters that already wait behind its line ends.
        waiting = [press.data for press in event.key_processor.input_queue]
        in_paste = any(len(data) == 1 and data.isprintable() for data in waiting)
        if in_paste and event.current_buffer.text.strip() not in commands:
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            pass
        except EOFError:
            return


def _lines() -> Iterator[str]:
    with open(
        sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False
    ) as lines:
        yield from (line.removesuffix("\n") for line in lines)
