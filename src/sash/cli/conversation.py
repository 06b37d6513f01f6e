"""The state of `sash chat`."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from sash.errors import SashError


class Question(NamedTuple):
    text: str
    images: tuple[str, ...] = ()  # as data: URLs, so that a saved conversation needs no other file


@dataclass(frozen=True)
class Conversation:
    system: str | None
    document: str | None  # goes before the first question
    turns: tuple[tuple[Question, str], ...] = ()  # each with its answer

    def messages(self, question: Question) -> list[dict[str, object]]:
        messages = [] if self.system is None else [_message("system", self.system)]
        for index, ((text, images), answer) in enumerate([*self.turns, (question, "")]):
            if not index and self.document is not None:
                text = f"{self.document}\n\n{text}"
            messages += [_message("user", text, images), _message("assistant", answer)]
        return messages[:-1]

    def with_turn(self, question: Question, answer: str) -> Self:
        return replace(self, turns=(*self.turns, (question, answer)))

    def undone(self) -> Self:
        if not self.turns:
            raise SashError("there is no turn to take back")
        return replace(self, turns=self.turns[:-1])

    def cleared(self) -> Self:
        return replace(self, turns=())

    def note(self) -> str:
        turns = [(question.text, answer, *question.images) for question, answer in self.turns]
        return json.dumps({"chat": vars(self) | {"turns": turns}})

    def resumed(self, note: str, path: Path) -> Self:
        """Restores the conversation from a cache file's note.

        `--system` and `--file` must match it.
        """
        if not note:
            return self
        try:
            stored = json.loads(note)["chat"]
            turns = tuple(
                (Question(text, tuple(images)), answer) for text, answer, *images in stored["turns"]
            )
            saved = replace(self, system=stored["system"], document=stored["document"], turns=turns)
        except (ValueError, KeyError, TypeError) as error:
            raise SashError(f"{path} has a note that is not a conversation of sash chat") from error
        for option, given, kept in (
            ("--system", self.system, saved.system),
            ("--file", self.document, saved.document),
        ):
            if given not in (None, kept):
                raise SashError(
                    f"the conversation in {path} began with another {option}; "
                    "leave the option out, or give --resume a new path"
                )
        return saved


def _message(role: str, text: str, images: tuple[str, ...] = ()) -> dict[str, object]:
    parts = [*({"type": "image", "url": url} for url in images), {"type": "text", "text": text}]
    return {"role": role, "content": parts}
