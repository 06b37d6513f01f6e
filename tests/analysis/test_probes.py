import json
import math
import random

import pytest
import torch

import sash
import support
from sash.analysis import probes
from support import load_transformers, with_tokenizer


@pytest.fixture
def model(tiny, tmp_path):
    return with_tokenizer(tiny("mistral"), tmp_path / "model$x^$")


def test_reach_ends_exactly_at_the_receptive_field(run, model, tmp_path):
    _, out, _ = run("probe", "reach", model, "--json", "--plot", tmp_path / "a.svg")
    result = json.loads(out)
    assert (result["receptive_field"], result["lossy"]) == (22, [])
    changes = dict(zip(result["distances"], result["changes"], strict=True))
    assert {21, 22, 43} <= changes.keys()
    assert all((change > 0) == (distance < 22) for distance, change in changes.items())
    # The engine skips tokens beyond the receptive field, so check with transformers too.
    dense, tokens = load_transformers(model), support.token_ids(44)
    for distance in (21, 22):
        changed = [token ^ (at == 43 - distance) for at, token in enumerate(tokens)]
        same = torch.equal(*(support.log_probs(dense, ids)[-1] for ids in (tokens, changed)))
        assert same == (distance == 22)


def test_another_layout_is_that_model_and_says_so(run, tiny):
    llm = sash.LLM(tiny("mistral"), window=5, pattern="LG")
    same = tiny("mistral", layout="LGL", sliding_window=5)
    assert llm.score(support.token_ids(40)) == sash.LLM(same).score(support.token_ids(40))
    _, out, _ = run("probe", "reach", tiny("llama"), "--window", 4, "--trials", 1)
    assert "no longer the same model: layout LLL with a window of 4" in " ".join(out.split())
    assert "past the receptive field" in out
    with pytest.raises(sash.SashError, match="read one another's keys"):
        sash.LLM(tiny("gemma4_text"), pattern="LG")


def test_a_layout_takes_a_plain_window_and_keeps_the_trained_length(tiny):
    with pytest.raises(sash.SashError, match="window must be a whole number"):
        sash.LLM(tiny("llama"), window=sash.Window(8, dilation=2))
    assert [sash.LLM(tiny("llama"), window=size).spec.max_length for size in (4096, 4097)] == [
        None,
        4096,
    ]


def test_perplexity_is_that_of_transformers(run, model, tmp_path):
    text = "".join(random.Random(0).choices("xyz é\n", k=300))
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = ["--file", tmp_path / "text", "--context", 97, "--passages", 2, "--json"]
    result = json.loads(
        run("probe", "perplexity", model, *arguments, "--plot", tmp_path / "a.pdf")[1]
    )
    start, *body = sash.LLM(model).tokenizer.encode(text)
    scores = [support.scores(load_transformers(model), [start, *body[at:][:96]]) for at in (0, 96)]
    expected = (-torch.stack(scores).view(2, 24, 4).mean(dim=(0, 2))).exp()
    assert result["perplexities"] == pytest.approx(expected.tolist(), rel=1e-4)
    assert not math.isclose(*result["perplexities"][:2])


@pytest.mark.hub
def test_a_window_loses_the_needle(run, tmp_path):
    arguments = [
        "--context",
        512,
        "--steps",
        2,
        "--trials",
        1,
        "--json",
        "--plot",
        tmp_path / "a.png",
    ]
    assert json.loads(run("probe", "needle", support.SMOL, *arguments)[1])["found"][0] == [1, 1]
    cut = probes.needle(sash.LLM(support.SMOL, window=64), None, 512, 2, 1, 0)
    assert cut.found[0] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["perplexity", "--file", "-"], "the text has 3 tokens, and the probe needs 64"),
        (["reach", "--file", "-", "--context", 50], "the probe needs 50"),
        (["needle", "--file", "-"], "the probe needs 64"),
        (["needle", "--context", 20], "needs a context of at least"),
        (["reach", "--pattern", "LXG"], "only the letters L and G"),
    ],
)
def test_bad_input_names_its_cause(run, model, arguments, message):
    code, out, err = run("probe", *arguments, model, stdin=b"a b")
    assert (code, out) == (1, "")
    assert message in err
