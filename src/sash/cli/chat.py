"""`sash chat`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from sash.cli import arguments, terminal
from sash.cli.conversation import Conversation
from sash.cli.flags import Given, with_flags
from sash.engine.config import EngineConfig
from sash.engine.params import SamplingParams
from sash.errors import SashError


@with_flags("engine", EngineConfig, without=["reuse"])
@with_flags("sampling", SamplingParams)
def chat(
    model: arguments.Model,
    file: Annotated[
        str | None, Option(help="UTF-8 text that goes before your first message.")
    ] = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    resume: Annotated[
        Path | None,
        Option(help="A file that keeps the conversation and its cache. Continued if it exists."),
    ] = None,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Talk with a model, one line a message.

    /retry answers again, /undo takes back the last turn and /clear takes back all of them.
    Ctrl-C stops a reply, and Ctrl-D leaves.
    """
    if file == "-":
        raise SashError("chat reads your messages from standard input, so --file needs a path")
    document = None if file is None else arguments.read_text(file).rstrip("\n")
    if resume and not resume.parent.is_dir():
        raise SashError(f"cannot keep the conversation in {resume}: there is no such folder")

    from sash.cache.file import UnfitCache
    from sash.llm import LLM

    llm = LLM(model, **engine)
    if llm.tokenizer is None or not llm.tokenizer.templates:
        raise SashError(
            f"{model} has no chat template; give one with --chat-template, "
            "or continue plain text with `sash generate`"
        )
    conversation = Conversation(system, document)
    if resume and resume.exists():
        try:
            note = llm.load_cache(resume)
        except UnfitCache as error:
            note = error.note
            terminal.console.print(f"{error}; the conversation will be read again", style="dim")
        conversation = conversation.resumed(note, resume)
        terminal.console.print(f"resumed after {len(conversation.turns)} turns", style="dim")
    saved, retries = conversation, 0

    def answered(before: Conversation, question: str) -> Conversation:
        # With the same seed, a retry would say the same.
        seed = {"seed": sampling["seed"] + retries} if "seed" in sampling else {}
        with terminal.prefill_bar() as progress:
            stream = llm.stream_chat(
                before.messages(question), progress=progress, **sampling | seed
            )
            output = terminal.print_stream(stream)
        terminal.print_summary(output, with_reuse=True)
        return before.with_turn(question, output.text)

    def save() -> None:
        nonlocal saved
        if resume and conversation != saved:
            # Only this branch, so that what was taken back does not stay in the file.
            branch, _ = llm.inputs.chat_format.prompt(conversation.messages(""))
            llm.save_cache(resume, conversation.note(), only=branch.tokens)
            saved = conversation

    for line in _lines():
        try:
            match line.strip():
                case "/clear":
                    conversation = conversation.cleared()
                case "/undo":
                    conversation = conversation.undone()
                case "/retry":
                    retries += 1
                    conversation = answered(conversation.undone(), conversation.turns[-1][0])
                case _:
                    conversation = answered(conversation, line)
            save()
        except (KeyboardInterrupt, SashError) as error:
            # At a terminal the conversation goes on; a script must not.
            if not sys.stdin.isatty():
                raise
            terminal.print_error(
                error if isinstance(error, SashError) else SashError("interrupted")
            )
    save()  # in case the last one was interrupted


def _lines() -> Iterator[str]:
    lines = _typed_lines() if sys.stdin.isatty() and sys.stdout.isatty() else _plain_lines()
    return filter(str.strip, lines)


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 (gives input() its editing and history)

    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            return


def _plain_lines() -> Iterator[str]:
    with open(
        sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False
    ) as lines:
        while True:
            if lines.isatty():
                terminal.console.print("> ", end="", style="bold")
            if not (line := lines.readline()):
                return
            yield line.removesuffix("\n")
