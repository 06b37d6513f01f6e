import codecs
import json
import shutil

import pytest

import sash
from sash.engine.core import Engine
from support import with_tokenizer

QUESTIONS = ["one", "café\u2028two", "three " * 30]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_tokenizer(tiny("gemma2"), tmp_path_factory.mktemp("batch"))


def line(custom_id, url="/v1/chat/completions", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url}
    body = {"model": "gpt-4o", "temperature": 0, "max_tokens": 9, "ignore_eos": True} | body
    return json.dumps(request | {"body": body}, ensure_ascii=False)


def asking(index, **body):
    return line(f"q{index}", messages=[{"role": "user", "content": QUESTIONS[index]}], **body)


@pytest.fixture
def batch(run, model, tmp_path):
    def call(text, *flags):
        (tmp_path / "a.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        code, _, err = run("batch", model, tmp_path / "a.jsonl", *flags)
        written = (tmp_path / "a.results.jsonl").read_text().splitlines()
        return code, list(map(json.loads, written)), err

    return call


def texts(results):
    return [r["response"]["body"]["choices"][0]["message"]["content"] for r in results]


@pytest.mark.parametrize(
    ("mark", "line_end"), [(b"", "\n"), (codecs.BOM_UTF8, "\r\n"), (b"\n", "\n \n\ufeff")]
)
def test_results_are_the_model_s_however_the_file_was_saved(batch, model, mark, line_end):
    lines = [asking(0, max_tokens=30), asking(1, stream=True), asking(2)]
    code, results, _ = batch(mark + line_end.join(lines).encode())
    llm, options = sash.LLM(model), {"temperature": 0, "ignore_eos": True}
    expected = [
        llm.chat([{"role": "user", "content": question}], max_tokens=count, **options).text
        for question, count in zip(QUESTIONS, (30, 9, 9), strict=True)
    ]
    assert (code, texts(results)) == (0, expected)
    assert [(r["custom_id"], r["error"]) for r in results] == [(f"q{i}", None) for i in range(3)]


def test_every_route_may_be_named(batch):
    lines = [
        line("a", "/v1/completions", prompt=["a", "b"], n=2),
        line("b", "/v1/responses", input="a"),
        line("c", "/tokenize", content="a"),
    ]
    a, b, c = (result["response"]["body"] for result in batch("\n".join(lines))[1])
    assert (len(a["choices"]), b["usage"]["output_tokens"], c["count"]) == (4, 9, len(c["tokens"]))


def test_each_bad_line_gets_its_error_and_is_tried_again(batch):
    faults = {
        "{": "is not JSON",
        "[]": "custom_id is a string",
        '{"custom_id": "a"}': "needs a url",
        line("b", "/v1/images"): "its url is '/v1/images'",
        asking(0, max_tokens=2): "line 1 has the same custom_id",
        asking(1, top_p=2): "top_p",
        line("c", "/v1/completions", prompt=[5] * 5000): "maximum context length",
    }
    code, (good, *bad), err = batch("\n".join([asking(0), *faults]))
    assert (code, good["error"], "only 1 of 8" in err) == (1, None, True)
    for number, (result, cause) in enumerate(zip(bad, faults.values(), strict=True), 2):
        assert result["response"]["status_code"] == 400
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert cause in result["error"]["message"]
        assert f"error: line {number}: " in err
    code, results, _ = batch("\n".join([asking(1), asking(0)]))
    assert (code, [r["custom_id"] for r in results], results[1]) == (0, ["q1", "q0"], good)


def test_it_goes_on_where_it_stopped(batch, tmp_path, monkeypatch):
    text, step = "\n".join(asking(i, max_tokens=20 * (3 - i)) for i in range(3)), Engine.step

    def stopping(engine):
        if engine.stats().running == 2:
            raise KeyboardInterrupt
        return step(engine)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", stopping)
        code, (first,), _ = batch(text)
    assert code == 130
    with (tmp_path / "a.results.jsonl").open("a") as file:
        file.write(json.dumps(first)[:60])  # as a kill leaves it
    code, results, err = batch(text)
    assert (code, "already has 1 answers" in err, first in results) == (0, True, True)
    assert [result["custom_id"] for result in results] == ["q0", "q1", "q2"]


def test_another_file_is_never_overwritten(batch, run, model, tmp_path):
    _, results, _ = batch(asking(0))
    code, kept, err = batch(asking(1))
    assert (code, kept, "answers to other requests" in err) == (1, results, True)
    assert "another model or setting" in batch(asking(0), "--quantize=int8")[2]
    for text in (asking(1), '{"id": "batch_req_1", "error": "theirs"}\n', '{"id": "batch_req_1"}'):
        (tmp_path / "other").write_text(text)
        code, _, err = run("batch", model, tmp_path / "a.jsonl", "-o", tmp_path / "other")
        assert (code, (tmp_path / "other").read_text()) == (1, text)
        assert "something other than results" in err
    assert "cannot keep the results" in batch(asking(1), "-o", tmp_path / "no" / "b")[2]


def test_answers_are_kept_only_under_all_that_they_depend_on(run, model, tmp_path):
    folder, requests = tmp_path / "model", tmp_path / "a.jsonl"
    requests.write_text(asking(0))

    def outcome(*flags, change=lambda: None):
        shutil.copytree(model, folder, dirs_exist_ok=True)
        change()
        code, _, err = run("batch", folder, requests, *flags)
        return code, "from another model or setting" in err

    def edit(name, old, new):
        content = (folder / name).read_bytes()
        assert old in content
        return lambda: (folder / name).write_bytes(content.replace(old, new))

    assert outcome() == outcome("--no-reuse", "--threads=1") == (0, False)
    answers = (tmp_path / "a.results.jsonl").read_bytes()
    weights = (folder / "model.safetensors").read_bytes()[-64:]
    for change in (
        edit("model.safetensors", weights, weights[32:] + weights[:32]),
        edit("chat_template.jinja", b"<turn>assistant", b"<turn>model"),
        edit("tokenizer.json", b'"first"', b'"always"'),
        edit("generation_config.json", b"{", b'{"repetition_penalty": 2,'),
        edit("config.json", b'"sliding_window": 8', b'"sliding_window": 9'),
    ):
        assert outcome(change=change) == (1, True)
    assert outcome("--kv-budget=9MB") == outcome("--quantize=int8") == (1, True)
    assert (tmp_path / "a.results.jsonl").read_bytes() == answers
