import codecs
import json
import os
import pty
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from safetensors.torch import load_file

import sash
import support
from sash.kernels.tensor_paths import choose_kernels
from support import with_tokenizer

SASH = str(Path(sys.executable).with_name("sash"))
TEXT = "a café\nin two lines\n"


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return str(
        with_tokenizer(
            tiny("gemma2", max_position_embeddings=10**6), tmp_path_factory.mktemp("cli")
        )
    )


@pytest.mark.parametrize(
    "arguments", [[], ["generate"], ["chat"], ["serve"], ["plan"], ["probe", "reach"]], ids=str
)
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", SASH, *arguments, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage" in done.stdout
    assert "sash.cli" in done.stderr
    assert "torch" not in done.stderr


def test_text_is_written_as_utf_8_in_any_locale(model):
    command = [SASH, "generate", model, "a", "--max-tokens", "60", "--top-k", "99", "--seed", "4"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True
    )
    expected = sash.LLM(model).generate("a", max_tokens=60, top_k=99, seed=4).text
    assert not expected.isascii()
    assert done.stdout.decode() == expected + "\n"


def test_text_goes_to_stdout_and_the_summary_to_stderr(run, model):
    code, out, err = run("generate", model, TEXT, "--max-tokens", 20, "--top-k", 9, "--seed", 4)
    expected = sash.LLM(model).generate(TEXT, max_tokens=20, top_k=9, seed=4)
    assert (code, out) == (0, expected.text + "\n")
    (line,) = err.splitlines()
    for part in ("tokens/s", "cache ", "full attention", f"kernel {choose_kernels().name}"):
        assert part in line


def test_the_summary_counts_drafts_unless_they_are_turned_off(run, model):
    command = [
        "generate",
        model,
        TEXT,
        "--max-tokens",
        200,
        "--ignore-eos",
        "--top-k",
        2,
        "--seed",
        0,
    ]
    on, off = run(*command, "--draft", model), run(*command, "--no-speculate")
    assert on[:2] == off[:2]
    assert re.search(r"[1-9]\d* of \d+ drafted accepted", on[2])
    assert "drafted" not in off[2]


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_comes_first_however_it_was_saved(run, model, tmp_path, mark, line_end):
    saved = mark + TEXT.replace("\n", line_end).encode()
    (tmp_path / "text").write_bytes(saved)
    expected = sash.LLM(model).generate(TEXT + "so", max_tokens=3)
    for flags, stdin in ([f"--file={tmp_path}/text"], b""), (["--file=-"], saved), ([], saved):
        _, out, _ = run("generate", model, "so", *flags, "--max-tokens=3", "--json", stdin=stdin)
        assert json.loads(out)["logprobs"] == expected.logprobs


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b"", "the prompt is empty"),
        (["--file", "-"], codecs.BOM_UTF8, "the prompt is empty"),
        (["--file", "[red]nothing"], b"", "cannot read [red]nothing: No such file"),
        (["--file", "-"], "hello".encode("utf-16"), "is not UTF-8 text"),
        (["hi", "--max-tokens", 0], b"", "max_tokens must be"),
        (["hi", "--kv-budget", 10], b"", "kv_budget is 10"),
    ],
)
def test_an_error_is_one_line(run, model, arguments, stdin, message):
    code, out, err = run("generate", model, *arguments, stdin=stdin)
    (line,) = err.splitlines()
    assert (code, out) == (1, "")
    assert line.startswith("error: ")
    assert message in line


def test_lossy_options_are_named_in_the_output(run, model):
    options = [
        "--streaming",
        "4+12",
        "--quantize",
        "int8",
        "--kv-dtype",
        "int8",
        "--kv-budget",
        "1MB",
    ]
    code, out, err = run("generate", model, "a", "--max-tokens", 2, "--json", *options)
    lossy = ["int8 weights", "int8 cache", "streaming 4+12"]
    assert (code, json.loads(out)["stats"]["lossy"]) == (0, lossy)
    assert f"not exact: {', '.join(lossy)}" in err
    assert "not exact" not in run("generate", model, "a", "--max-tokens", 2)[2]
    assert run("generate", model, "a", "--streaming", "1020")[0] == 2


def test_chat_remembers_the_conversation(run, model, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    options = ["--system", "be brief", "--file", tmp_path / "text", "--max-tokens", 9]
    code, out, err = run("chat", model, *options, stdin=b"one\r\n\ntwo\n")
    llm, messages, replies = sash.LLM(model), [{"role": "system", "content": "be brief"}], ""
    for content in (TEXT + "\none", "two"):
        messages.append({"role": "user", "content": content})
        reply = llm.chat(messages, max_tokens=9)
        messages.append({"role": "assistant", "content": reply.text})
        replies += reply.text + "\n"
    assert (code, out) == (0, replies)
    assert err.splitlines()[1].startswith(f"{reply.stats.prompt_tokens} prompt tokens")


def test_retry_undo_and_clear(run, model):
    def talk(*lines):
        """The replies, and the length of each one's prompt."""
        options = ["--system=s", "--max-tokens=9", "--temperature=1", "--seed=1"]
        code, out, err = run("chat", model, *options, stdin="\n".join(lines).encode())
        assert code == 0
        return out, [int(line.split()[0]) for line in err.splitlines()]

    (one, [first]), (_, [_, second]) = talk("one"), talk("one", "two")
    assert first < second
    assert talk("one", "/undo", "one") == (2 * one, [first, first])
    assert talk("one", "two", "six", " /undo", "/undo", "two")[1][-1] == second
    assert talk("one", "two", "/clear", "one")[1] == [first, second, first]
    assert talk("one", "two", "/retry")[1] == [first, second, second]
    assert talk("one", "/retry")[0] != 2 * one  # in spite of the seed
    assert "no turn to take back" in run("chat", model, stdin=b"/retry")[2]
    assert "no command /set temperature 0;" in run("chat", model, stdin=b"/set temperature 0")[2]
    assert len(talk("/usr/bin is what?", " /set")[1]) == 2


def test_an_overlong_file_is_refused_before_the_first_question(run, model, tmp_path):
    (tmp_path / "text").write_text("a b " * 3000)
    code, _, err = run("chat", model, "--file", tmp_path / "text", "--temp", 1, "--kv-budget", "1M")
    assert (code, bool(re.search(r"--file is too long: .* 6,0\d\d tokens", err))) == (1, True), err


def test_chat_resumes_without_reading_its_document_again(run, model, tmp_path):
    (tmp_path / "text").write_text(TEXT * 30)
    start = [
        "chat",
        model,
        "--max-tokens=9",
        "--temperature=1",
        "--seed=1",
        "--file",
        tmp_path / "text",
    ]
    resume = ["--resume", tmp_path / "kept"]
    _, whole, _ = run(*start, stdin=b"one\ntwo\nthree")
    _, first, _ = run(*start, *resume, stdin=b"one")
    _, second, _ = run(*start, *resume, stdin=b"two")
    _, third, err = run(*start[:5], *resume, stdin=b"three")
    assert first + second + third == whole
    total, reused = map(int, re.search(r"(\d+) prompt tokens \((\d+) reused", err).groups())
    assert total - 128 < reused > 500

    kept = (tmp_path / "kept").read_bytes()
    code, _, err = run(*start, "--system=new", *resume, stdin=b"four")
    assert (code, (tmp_path / "kept").read_bytes()) == (1, kept)
    assert "began with another --system" in err
    code, _, err = run(*start, "--resume", tmp_path / "text", stdin=b"four")
    assert (code, (tmp_path / "text").read_text()) == (1, TEXT * 30)


def test_a_resumed_chat_drops_what_was_taken_back_and_survives_another_machine(
    run, model, tmp_path, monkeypatch
):
    chat = ["chat", model, "--max-tokens=3", "--resume", tmp_path / "kept"]
    assert run(*chat, stdin=b"one " * 99 + b"\n" + b"z" * 200 + b"\n/undo")[0] == 0
    stored = [tensor for name, tensor in load_file(tmp_path / "kept").items() if "tokens" in name]
    secret = sash.LLM(model).tokenizer.encode("z")[-1]
    assert stored
    assert not any((tensor == secret).sum() > 3 for tensor in stored)
    assert b"zzzz" not in (tmp_path / "kept").read_bytes()

    code, _, err = run(*chat, "--quantize=int8", stdin=b"two")
    assert (code, "another model" in err, "after 1 turns" in err) == (0, True, True)
    monkeypatch.setenv("SASH_KERNEL", "reference")
    code, _, err = run(*chat, stdin=b"two")
    assert code == 0
    assert ("read again" in err, "after 2 turns" in err, "reused" in err) == (True, True, False)


def test_chat_answers_one_question_about_standard_input(run, model):
    code, out, _ = run("chat", model, "/help", "--file=-", "--max-tokens=9", stdin=b"a text\n")
    expected = sash.LLM(model).chat([{"role": "user", "content": "a text\n\n/help"}], max_tokens=9)
    assert (code, out) == (0, expected.text + "\n")


def test_a_retry_differs_though_the_default_is_greedy(run, model):
    chat = ["chat", model, "--max-tokens=30", "--seed=1"]
    once = run(*chat, stdin=b"one\n/exit\ntwo")[1]
    assert run(*chat, stdin=b"one\n/undo\none")[1] == 2 * once
    again = run(*chat, stdin=b"one\n/retry")[1]
    assert again.startswith(once)
    assert again != 2 * once


def test_generate_points_to_chat_if_the_model_ends_at_once(run, model):
    first = sash.LLM(model).generate("a", max_tokens=1).tokens[0]
    assert "sash chat" in run("generate", model, "a", "--stop-token-ids", first)[2]
    assert "sash chat" not in run("generate", model, "a", "--max-tokens", 5)[2]


def test_the_version(run):
    assert run("--version")[:2] == (0, f"sash {version('sash')}\n")


def test_chat_needs_a_template(run, tiny, tmp_path):
    code, _, err = run("chat", with_tokenizer(tiny("mistral"), tmp_path, template=None))
    assert code == 1
    assert "has no chat template" in err


def test_a_long_prefill_shows_a_bar_and_stops_on_ctrl_c(model, tmp_path):
    (tmp_path / "text").write_text("a b c d " * 200_000)
    ours, theirs = pty.openpty()
    command = [SASH, "generate", model, "--file", tmp_path / "text"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(theirs)
        shown = b""
        while b"Reading the prompt" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert process.communicate() == (b"", None)
    assert process.returncode == 130
    assert b"Traceback" not in shown + os.read(ours, 65536)
    os.close(ours)


@pytest.mark.hub
def test_the_demo(run):
    code, out, err = run("generate", support.GPT_NEO, "--file", support.DOCUMENT, "--max-tokens=12")
    assert code == 0
    assert len(out.split()) > 5
    assert "12 new" in err


def test_every_file_and_the_pipe_are_read_in_order(run, model, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}{name}\n")
    flags = [f"--file={tmp_path}/a", f"--file={tmp_path}/b", "--max-tokens=9", "--ignore-eos"]
    llm, options = sash.LLM(model), {"max_tokens": 9, "ignore_eos": True}
    out = json.loads(run("generate", model, "so", *flags, "--json", stdin=b"cc\n")[1])
    assert out["logprobs"] == llm.generate("aa\nbb\ncc\nso", **options).logprobs
    for question in ("why", "how"):  # the pipe belongs to its question, and so may differ
        code, _, _ = run("chat", model, question, *flags, "--resume", tmp_path / "c", stdin=b"cc\n")
        assert code == 0
    saved = json.loads(llm.load_cache(tmp_path / "c"))["chat"]
    assert saved["document"] == "aa\n\nbb"
    assert [question for question, _ in saved["turns"]] == ["cc\n\nwhy", "cc\n\nhow"]


def test_a_silent_pipe_is_explained(model):
    command = [Path(sys.executable).with_name("sash"), "chat", model, "why", "--max-tokens=1"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        assert b"waiting for standard input" in process.stderr.readline()
        process.communicate(b"late")
    assert process.returncode == 0
