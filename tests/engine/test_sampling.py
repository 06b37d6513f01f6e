import pytest
import torch

import sash
import support
from support import edited, load_transformers, token_ids

PROMPT = token_ids(12)


def configured(tiny, folder, **defaults):
    return sash.LLM(edited(tiny("mistral"), folder, file="generation_config.json", **defaults))


def tokens(llm, **options):
    return llm.generate(PROMPT, max_tokens=30, ignore_eos=True, **options).tokens


@pytest.mark.long
def test_a_seed_repeats_and_logprobs_ignore_the_filters(path, tiny):
    llm = sash.LLM(tiny("mistral"))
    options = {"temperature": 0.7, "top_k": 3, "ignore_eos": True, "max_tokens": 40}
    out = llm.generate(PROMPT, seed=1, **options)
    assert out.tokens == llm.generate(PROMPT, seed=1, **options).tokens
    assert out.tokens != llm.generate(PROMPT, seed=2, **options).tokens
    expected = support.log_probs(load_transformers(tiny("mistral")), PROMPT + out.tokens)[11:-1]
    chosen = expected.gather(1, torch.tensor(out.tokens)[:, None])
    torch.testing.assert_close(torch.tensor(out.logprobs), chosen[:, 0], atol=2e-5, rtol=0)
    assert set((expected > chosen).sum(1).tolist()) == {0, 1, 2}


def test_defaults_come_from_the_generation_config(tiny, tmp_path):
    plain = sash.LLM(tiny("mistral"))
    greedy, sampled = tokens(plain), tokens(plain, temperature=0.6, top_p=0.8, seed=3)
    assert greedy == tokens(plain, temperature=0) != sampled
    llm = configured(tiny, tmp_path / "a", do_sample=True, temperature=0.6, top_p=0.8)
    assert tokens(llm, seed=3) == sampled
    assert tokens(llm, temperature=0) == greedy
    assert tokens(configured(tiny, tmp_path / "b", do_sample=False, temperature=0.6)) == greedy


def test_a_filter_alone_turns_sampling_on(tiny):
    llm = sash.LLM(tiny("mistral"))
    assert tokens(llm, top_p=0.9, seed=0) == tokens(llm, top_p=0.9, temperature=1, seed=0)


def test_the_repetition_penalty_is_that_of_transformers(tiny, tmp_path):
    llm = configured(tiny, tmp_path, repetition_penalty=1.5, eos_token_id=None)
    expected = load_transformers(tmp_path).generate(torch.tensor([PROMPT]), max_new_tokens=30)
    assert tokens(llm) == expected[0, 12:].tolist() != tokens(llm, repetition_penalty=1)


def test_an_end_token_stops_unless_ignored(tiny, tmp_path):
    greedy = tokens(sash.LLM(tiny("mistral")))
    llm = configured(tiny, tmp_path, eos_token_id=[300, greedy[4]])
    out = llm.generate(PROMPT, max_tokens=30)
    assert (out.tokens, out.finish_reason) == (greedy[: greedy.index(greedy[4]) + 1], "stop")
    assert tokens(llm) == greedy


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size=3 is not supported"),
        ({"temperature": 10**400}, "in the generation config, temperature must be"),
        ({"top_p": 2}, "in the generation config, top_p must be"),
        ({"stop_strings": [""]}, "in the generation config, stop must be"),
        ({"eos_token_id": [[2]]}, "eos_token_id must be a token id or a list"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id or a list"),
        ({"suppress_tokens": list(range(400))}, "leaves no token"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_a_default_that_cannot_be_honoured_is_refused_at_load(tiny, tmp_path, defaults, message):
    with pytest.raises(sash.SashError, match=message):
        configured(tiny, tmp_path, **defaults)


@pytest.mark.long
def test_suppressed_tokens_are_those_of_transformers(path, tiny, tmp_path):
    greedy = tokens(sash.LLM(tiny("mistral")))
    lists = {"suppress_tokens": [*greedy[1:9], 10**6], "begin_suppress_tokens": greedy[:1]}
    llm = configured(tiny, tmp_path, eos_token_id=None, **lists)
    expected = load_transformers(tmp_path).generate(torch.tensor([PROMPT]), max_new_tokens=30)
    assert tokens(llm) == expected[0, 12:].tolist()
    assert tokens(llm)[0] != greedy[0]
    assert not set(tokens(llm, temperature=9, seed=0)) & set(greedy[1:9])


def test_a_stored_top_k_of_minus_one_is_no_limit(tiny, tmp_path):
    llm = configured(tiny, tmp_path, do_sample=True, top_k=-1)
    assert tokens(llm, seed=1) == tokens(sash.LLM(tiny("mistral")), temperature=1, seed=1)


def test_penalties_and_biases_follow_openai_s_formula(path, tiny):
    llm, model = sash.LLM(tiny("mistral")), load_transformers(tiny("mistral"))
    options = {"presence_penalty": 0.4, "frequency_penalty": -0.9, "logit_bias": {7: 2.5, 9: -100}}
    out = llm.generate(PROMPT, max_tokens=12, ignore_eos=True, top_logprobs=3, **options)
    expected = support.log_probs(model, PROMPT + out.tokens)[11:-1]
    for step, row in enumerate(expected):
        counts = torch.tensor(out.tokens[:step], dtype=torch.int64).bincount(minlength=len(row))
        adjusted = row - 0.4 * (counts > 0) + 0.9 * counts
        adjusted[[7, 9]] += torch.tensor([2.5, -100])
        assert out.tokens[step] == adjusted.argmax()
        top_tokens, top_logprobs = zip(*out.top_logprobs[step], strict=True)
        assert list(top_tokens) == row.topk(3).indices.tolist()
        assert top_logprobs == pytest.approx(row.topk(3).values.tolist(), abs=2e-5)
    assert out.tokens != expected.argmax(1).tolist()


@pytest.mark.parametrize("least", [1, 2, 70])
def test_min_tokens_holds_back_end_tokens_and_stop_strings(tiny, tmp_path, least):
    llm = sash.LLM(support.with_tokenizer(tiny("gemma2"), tmp_path))
    (end,), letter = llm.inputs.defaults.end_tokens, llm.tokenizer.encode("aa")[-1]
    out = llm.generate([5], min_tokens=least, logit_bias={end: 100, letter: 50})
    assert (out.tokens, out.finish_reason) == ([letter] * least + [end], "stop")
    out = llm.generate([5], min_tokens=least, logit_bias={letter: 100}, stop="a")
    assert (out.text, len(out.tokens)) == ("a" * least, least + 1)


@pytest.mark.parametrize("span", [0, 1, 5, 20])
def test_the_repetition_penalty_may_cover_only_the_latest_tokens(tiny, span):
    found = tokens(sash.LLM(tiny("mistral")), repetition_penalty=3, repeat_last_n=span)
    history = PROMPT + found
    with torch.no_grad():
        rows = load_transformers(tiny("mistral"))(torch.tensor([history])).logits[0]
    for length, token in enumerate(found, len(PROMPT)):
        logits, recent = rows[length - 1], history[max(0, length - span) : length]
        logits[recent] = torch.where(logits[recent] > 0, logits[recent] / 3, logits[recent] * 3)
        assert token == logits.argmax()
