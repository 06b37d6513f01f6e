"""`sash chat`."""

from __future__ import annotations

import base64
import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sash.cli import arguments, terminal, typed
from sash.cli.conversation import Conversation, Question
from sash.cli.flags import Given, with_flags
from sash.engine.config import EngineConfig
from sash.engine.params import SamplingParams
from sash.errors import PromptTooLong, SashError, prefixed_errors
from sash.files.images import image_bytes, open_image, upright

if TYPE_CHECKING:
    from sash.llm import LLM

_COMMANDS = {
    "/image": "Adds the file at that path to your next message",
    "/retry": "Answers the last message again, in another way",
    "/undo": "Takes back the last message and its answer",
    "/clear": "Takes back all of them",
    "/help": "Shows this",
    "/exit": "Leaves, as Ctrl-D does",
}
_KEYS = {
    "Alt-Enter": "Starts a new line. A paste is one message",
    "Ctrl-C": "Stops an answer, and keeps what it has",
}
_RETRY_SAMPLING = {"temperature": 0.8, "top_p": 0.9}  # for a model that is greedy by default
_RECALLED_TURNS = 3


@with_flags("engine", EngineConfig, without=["reuse"])
@with_flags("sampling", SamplingParams)
def chat(
    model: arguments.Model,
    question: Annotated[
        str | None, Argument(help="Answer this one message, and leave.", show_default=False)
    ] = None,
    file: Annotated[
        list[str] | None,
        Option(help="UTF-8 text that goes before your first message. May repeat."),
    ] = None,
    image: Annotated[
        list[str] | None, Option(help="An image that goes with your first message. May repeat.")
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
    """Talk with a model. /help lists the commands and keys."""
    if question is not None and not question.strip():
        raise SashError("the question is empty")
    files = file or []
    if "-" in files and question is None:
        raise SashError(
            "chat reads your messages from standard input, so --file needs a path, "
            "unless the question is an argument"
        )
    texts = [arguments.read_text(path).rstrip("\n") for path in files]
    document = "\n\n".join(texts) if texts else None
    if question is not None and (piped := arguments.piped_text(files).rstrip("\n")):
        question = f"{piped}\n\n{question}"
    images = list(map(_inline, image or ()))
    if resume and not resume.parent.is_dir():
        raise SashError(f"cannot keep the conversation in {resume}: there is no such folder")

    with typed.messages() if question is None else nullcontext() as messages:
        session = _Session(_load(model, engine), sampling, Conversation(system, document), resume)
        for url in images:
            session.attach(url)
        if messages:
            _converse(session, messages)
        else:
            session.ask(str(question))
        session.save()


def _inline(path: str) -> str:
    """The image as a data: URL. One that is damaged is refused now."""
    data = image_bytes(path, opens_paths=True)
    with prefixed_errors(f"in {path}, "):
        upright(open_image(data, opens_paths=False))
    return f"data:;base64,{base64.b64encode(data).decode()}"


def _typed_path(text: str) -> str:
    """A terminal quotes the path of a file that is dropped on it."""
    with suppress(ValueError):
        if not os.path.exists(text) and len(words := shlex.split(text)) == 1:  # noqa: PTH110 (any text)
            return words[0]
    return text


def _load(model: str, options: Given) -> LLM:
    from sash.llm import LLM

    with terminal.loading_bar():
        llm = LLM(model, **options)
    if llm.tokenizer is None or not llm.tokenizer.templates:
        raise SashError(
            f"{model} has no chat template; give one with --chat-template, "
            "or continue plain text with `sash generate`"
        )
    return llm


def _converse(session: _Session, messages: Iterable[str]) -> None:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        recalled = session.conversation.turns[-_RECALLED_TURNS:]
        terminal.print_turns(
            [("[image] " * len(q.images) + q.text, answer) for q, answer in recalled]
        )
        terminal.console.print("/help lists the commands and keys", style="dim")
    for message in messages:
        try:
            match message.strip():
                case "/exit" | "/bye":
                    return
                case "/help":
                    for name, meaning in (_COMMANDS | _KEYS).items():
                        terminal.console.print(f"{name:<11}{meaning}")
                case "/clear":
                    session.clear()
                case "/undo":
                    session.undo()
                case "/retry":
                    session.retry()
                case "/image":
                    raise SashError("/image needs the path of a file after it")
                case line if message.startswith("/image "):
                    session.attach(_inline(_typed_path(line.removeprefix("/image").strip())))
                case line if re.fullmatch(r"/[\w?-]*( .*)?", message.rstrip()):
                    raise SashError(
                        f"there is no command {line}; /help lists them. "
                        "To send it as a message, start with a space"
                    )
                case _:
                    session.ask(message)
            session.save()
        except (KeyboardInterrupt, SashError) as error:
            if not at_terminal:  # a script must not go on
                raise
            if isinstance(error, SashError):
                terminal.print_error(error)
            else:
                terminal.print_note("stopped; /retry answers it again, and /undo takes it back")
                session.save()


class _Session:
    def __init__(
        self, llm: LLM, sampling: Given, conversation: Conversation, path: Path | None
    ) -> None:
        self._llm, self._sampling, self._path = llm, sampling, path
        if path and path.exists():
            conversation = conversation.resumed(self._load_note(path), path)
            terminal.console.print(f"resumed after {len(conversation.turns)} turns", style="dim")
        self.conversation = self._saved = conversation
        self._unanswered: Question | None = None  # a message whose answer failed
        self._attached: tuple[str, ...] = ()  # images for the next message
        self._retries = 0
        if conversation.document is not None and not conversation.turns:
            self._check_document()

    def attach(self, url: str) -> None:
        from sash.text.prompt.images import CANNOT_SEE

        if self._llm.inputs.image_format is None:
            raise SashError(CANNOT_SEE)
        self._attached += (url,)

    def ask(self, text: str) -> None:
        question = self._unanswered = Question(text, self._attached)
        self._attached = ()
        self._answer(self.conversation, question, self._sampling)

    def retry(self) -> None:
        self._retries += 1
        sampling, inputs = dict(self._sampling), self._llm.inputs
        if "seed" in sampling:
            sampling["seed"] += self._retries
        if not inputs.sampling(sampling).temperature:
            sampling = _RETRY_SAMPLING | sampling
        if self._unanswered is None:
            self._answer(self.conversation.undone(), self.conversation.turns[-1][0], sampling)
        else:
            self._answer(self.conversation, self._unanswered, sampling)

    def undo(self) -> None:
        if self._unanswered is None and not self._attached:
            self.conversation = self.conversation.undone()
        self._unanswered, self._attached = None, ()

    def clear(self) -> None:
        self.conversation, self._unanswered = self.conversation.cleared(), None
        self._attached = ()

    def save(self) -> None:
        if self._path and self.conversation != self._saved:
            # Only this branch, so that what was taken back does not stay in the file.
            branch = self._llm.inputs.chat_prompt(self.conversation.messages(Question("")), {})
            self._llm.save_cache(self._path, self.conversation.note(), only=branch)
            self._saved = self.conversation

    def _answer(self, before: Conversation, question: Question, sampling: Given) -> None:
        pieces: list[str] = []
        try:
            with terminal.prefill_bar() as progress:
                messages = before.messages(question)
                stream = self._llm.stream_chat(messages, progress=progress, **sampling)
                output = terminal.print_stream(stream, pieces)
        except KeyboardInterrupt:
            self.conversation, self._unanswered = before.with_turn(question, "".join(pieces)), None
            raise
        self.conversation, self._unanswered = before.with_turn(question, output.text), None
        terminal.print_summary(output)

    def _check_document(self) -> None:
        try:
            self._llm.engine.validated(
                self._llm.inputs.chat(self.conversation.messages(Question("?")), {})
            )
        except PromptTooLong as error:
            raise SashError(
                f"--file is too long: it makes a prompt of about {error.length:,} tokens, "
                f"and there is room for {error.limit:,}"
            ) from error

    def _load_note(self, path: Path) -> str:
        from sash.cache.file import UnfitCache

        try:
            with terminal.prefill_bar() as progress:
                return self._llm.load_cache(path, progress=progress)
        except UnfitCache as error:
            if not error.note:  # a cache alone, which saving would destroy
                raise
            terminal.console.print(f"{error}; the conversation will be read again", style="dim")
            return error.note
