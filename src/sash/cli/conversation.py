"""The state of `sash chat`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from sash.errors import SashError


@dataclass(frozen=True)
class Conversation:
    system: str | None
    document: str | None  # goes before the first question
    turns: tuple[tuple[str, str], ...] = ()  # question and answer

    def messages(self, question: str) -> list[dict[str, str]]:
        texts = [text for turn in self.turns for text in turn] + [question]
        if self.document is not None:
            texts[0] = f"{self.document}\n\n{texts[0]}"
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        roles = ("user", "assistant")
        return messages + [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]

    def with_turn(self, question: str, answer: str) -> Self:
        return replace(self, turns=(*self.turns, (question, answer)))

    def undone(self) -> Self:
        if not self.turns:
            raise SashError("there is no turn to take back")
        return replace(self, turns=self.turns[:-1])

    def cleared(self) -> Self:
        return replace(self, turns=())

    def note(self) -> str:
        return json.dumps({"chat": asdict(self)})

    def resumed(self, note: str, path: Path) -> Self:
        """Restores the conversation from a cache file's note.

        `--system` and `--file` must match it.
        """
        if not note:
            return self
        try:
            stored = json.loads(note)["chat"]
            turns = tuple((question, answer) for question, answer in stored["turns"])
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
