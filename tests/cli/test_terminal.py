"""`sash chat` in a pseudo-terminal."""

import json
import os
import signal
from contextlib import contextmanager

import pexpect
import pytest

import sash
from serving import SASH
from support import with_tokenizer

FUNCTION = "def double(x):\n\n\treturn 2 * x"
ANSWERED = "prompt tokens"


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_tokenizer(
        tiny("mistral", max_position_embeddings=1 << 20), tmp_path_factory.mktemp("terminal")
    )


@contextmanager
def chatting(model, *flags):
    with pexpect.spawn(
        SASH,
        ["chat", *map(str, [model, "--ignore-eos", *flags])],
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        encoding="utf-8",
        timeout=60,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as chat:
        yield chat
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0


def type_in(chat, keys, then=None):
    chat.expect_exact("\x1b[J\x1b[0m>")  # the prompt
    chat.send(keys)
    if then:
        chat.expect_exact(then)


def questions(model, path):
    return [turn[0] for turn in json.loads(sash.LLM(model).load_cache(path))["chat"]["turns"]]


def test_editing_pasting_and_resuming(model, tmp_path):
    flags, pasted = ["--max-tokens=3", "--resume", tmp_path / "kept"], FUNCTION.replace("\n", "\r")
    with chatting(model, *flags) as chat:
        chat.expect_exact("\x1b[?2004h")  # it asks the terminal to mark pastes before it loads
        chat.send(f"\x1b[200~{'a' * 4100}\r{pasted}\x1b[201~\r")  # longer than a terminal's line
        chat.expect_exact(ANSWERED)
        type_in(chat, "ne\x01o\r", ANSWERED)  # Ctrl-A goes to the start of the line
        type_in(chat, f"\x1b[200~{pasted}\x1b[201~\r", ANSWERED)
        type_in(chat, "two\x1b\rlines\r", ANSWERED)
        type_in(chat, "/help\r", "Alt-Enter")
        type_in(chat, "/exot\r", "no command /exot")
        type_in(chat, "never mind\x03")
        type_in(chat, "/exit\r")
    assert questions(model, tmp_path / "kept") == [
        f"{'a' * 4100}\n{FUNCTION}",
        "one",
        FUNCTION,
        "two\nlines",
    ]
    with chatting(model, *flags) as chat:
        for shown in ("resumed after 4 turns", "> one", "> def double", "> two"):
            chat.expect_exact(shown)
        type_in(chat, "\x04")


def test_retry_redoes_the_interrupted_message(model, tmp_path):
    # In small chunks, a long message takes seconds to read.
    flags = ["--max-tokens=3", "--chunk-size=4", "--resume", tmp_path / "kept"]
    long = f"\x1b[200~{'a b c d ' * 300}\x1b[201~\r"
    with chatting(model, *flags) as chat:
        type_in(chat, "one\r", ANSWERED)
        for message, command in ((long.replace("a", "e"), "/undo"), (long, "/retry")):
            type_in(chat, message, "Reading the prompt")
            chat.sendintr()
            chat.expect_exact("stopped; /retry")
            type_in(chat, f"{command}\r")
        chat.expect_exact(ANSWERED)
        type_in(chat, "\x04")
    assert questions(model, tmp_path / "kept") == ["one", "a b c d " * 300]


def test_ctrl_c_keeps_the_question_and_the_partial_answer(model, tmp_path):
    with chatting(model, "--resume", tmp_path / "kept", "--max-tokens=3000") as chat:
        type_in(chat, "one\r")
        chat.expect("(?s)one.{900}")
        chat.sendintr()
        chat.expect_exact("stopped; /retry")
        type_in(chat, "\x04")
    ((question, answer),) = json.loads(sash.LLM(model).load_cache(tmp_path / "kept"))["chat"][
        "turns"
    ]
    assert (question, len(answer) > 100) == ("one", True)
