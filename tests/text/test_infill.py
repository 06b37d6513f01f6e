"""Fill in the middle, in the library and on the server."""

import json

import pytest

import sash
from serving import serving
from support import with_tokenizer

MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>", "<repo_name>"]
OPTIONS = {"max_tokens": 5, "temperature": 0}


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    return sash.LLM(
        with_tokenizer(tiny("starcoder2", vocab_size=306), folder, extra_special=MARKERS)
    )


def test_the_prompt_has_the_markers_and_no_text_can_forge_one(llm):
    by_hand = llm.generate("<fim_prefix>def f(<fim_suffix>): x<fim_middle>", **OPTIONS)
    assert llm.generate("def f(", suffix="): x", **OPTIONS).logprobs == by_hand.logprobs
    (request,) = llm.inputs.text([""], {"suffix": "a <fim_middle> b"})
    assert [token for token in request.prompt if token > 300] == [301, 302, 303]
    next_file = llm.generate("a", suffix="", logit_bias={304: 100}, **OPTIONS)
    assert (next_file.tokens, next_file.finish_reason) == ([304], "stop")


def test_a_model_without_the_markers_says_so(load):
    with pytest.raises(sash.SashError, match="cannot fill in the middle"):
        load("gemma3").generate("a", suffix="b")


def test_the_routes(llm):
    context = "<repo_name>project\n<file_sep>b.py\nb<file_sep>file\n"
    expected = llm.generate(f"{context}<fim_prefix>def f(<fim_suffix>)<fim_middle>", **OPTIONS)
    alone = llm.generate("def f(", suffix=")", **OPTIONS).text
    body = {"input_prefix": "def ", "prompt": "f(", "input_suffix": ")", "n_predict": 5}
    body |= {"input_extra": [{"filename": "b.py", "text": "b", "time": 1}], "temperature": 0}
    body |= {"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True}
    with serving(llm) as client:
        whole = client.post("/infill", json=body).json()
        assert (whole["content"], whole["stop_type"]) == (expected.text, "limit")
        assert whole["tokens_evaluated"] == expected.stats.prompt_tokens
        lines = client.post("/infill", json=body | {"stream": True}).text.split("\n\n")[:-1]
        events = [json.loads(line.removeprefix("data: ")) for line in lines]
        assert ("".join(e["content"] for e in events), events[-1]["stop"]) == (expected.text, True)
        assert client.post("/infill", json=body | {"n_predict": 0}).json()["content"] == ""
        reply = client.post("/v1/completions", json={"prompt": "def f(", "suffix": ")"} | OPTIONS)
        assert reply.json()["choices"][0]["text"] == alone
