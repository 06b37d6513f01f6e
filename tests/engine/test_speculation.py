"""Speculation shows only in the speed. Steps are counted here, and never timed."""

import json
import random
from itertools import count
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file, save_file

import sash
from drafting import Scripted, same, script, with_every_ending
from sash.engine.speculation.costs import StepCosts
from sash.engine.speculation.lookup import Lookup
from support import assert_pages_conserved, ctrl_c_after, lines_run, token_ids, with_tokenizer

GREEDY = {"temperature": 0, "ignore_eos": True}
SAMPLED = {"temperature": 0.9, "top_k": 30, "seed": 3, "ignore_eos": True, "top_logprobs": 2}
PENALIZED = SAMPLED | {"repetition_penalty": 1.3, "frequency_penalty": 0.4}
LETTERS = dict.fromkeys(range(261, 287), 100)


@pytest.fixture
def folder(tiny, tmp_path):
    return with_tokenizer(tiny("gemma2", layout="LGL", sliding_window=64), tmp_path / "model")


@pytest.mark.parametrize("options", [GREEDY, SAMPLED, PENALIZED], ids=["greedy", "seed", "penalty"])
@pytest.mark.parametrize(
    "engine",
    [{}, {"dtype": "bfloat16", "quantize": "int4", "kv_dtype": "int8"}],
    ids=["plain", "quantized"],
)
def test_a_draft_may_be_wrong_at_any_position(native_path, folder, options, engine):
    plain, llm = (sash.LLM(folder, speculate=on, **engine) for on in (False, True))
    prompt, options = token_ids(110), options | {"max_tokens": 40}
    expected = plain.generate(prompt, **options)
    for wrong in range(0, 40, 1 if native_path == "portable" else 9):
        script(llm, {tuple(prompt): expected.tokens}, {wrong}.__contains__)
        out = llm.generate(prompt, **options)
        assert same(out, expected)
        assert 34 <= out.stats.accepted_tokens <= out.stats.drafted_tokens
        assert_pages_conserved(llm.cache)
    assert (expected.stats.drafted_tokens, expected.stats.accepted_tokens) == (0, 0)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "cohere2", "gpt_neo", "llama"])
def test_every_kind_of_layer_verifies(tiny, family):
    engine = {"streaming": sash.Window(20, first=3)} if family == "llama" else {}
    plain, llm = (sash.LLM(tiny(family), speculate=on, **engine) for on in (False, True))
    prompts = [token_ids(length, seed=length) for length in (1, 60, 130)]
    expected = plain.generate_many(prompts, max_tokens=150, **SAMPLED)
    replies = {tuple(p): out.tokens for p, out in zip(prompts, expected, strict=True)}
    script(llm, replies, lambda index: index % 11 == 0)
    outputs = llm.generate_many(prompts, max_tokens=150, **SAMPLED)
    assert all(map(same, outputs, expected))
    assert all(out.stats.accepted_tokens > 100 for out in outputs)


def test_a_reply_ends_inside_a_draft_as_it_would_outside(folder):
    plain, llm, prompt = sash.LLM(folder, speculate=False), sash.LLM(folder), token_ids(50)
    options = {"seed": 0, "temperature": 2, "logit_bias": LETTERS, "max_tokens": 30}
    whole = plain.generate(prompt, **options)
    script(llm, {tuple(prompt): whole.tokens + whole.tokens})
    for out in with_every_ending(llm, plain, prompt, options):
        assert out.stats.accepted_tokens >= len(out.tokens) - 2


def test_no_rejected_key_is_retained_or_saved(folder, tmp_path):
    plain, llm, prompt = sash.LLM(folder, speculate=False), sash.LLM(folder), token_ids(100)
    options = {"seed": 0, "temperature": 2, "logit_bias": LETTERS, "max_tokens": 200}
    whole = plain.generate(prompt, **options)
    script(llm, {tuple(prompt): whole.tokens}, lambda index: index % 13 == 0)
    # It stops at position 255, with a draft that runs on into the next page.
    options["stop"] = whole.text[151:155]
    for name, engine in (("plain", plain), ("drafted", llm)):
        engine.clear_cache()
        assert len(engine.generate(prompt, **options).tokens) == 155
        engine.save_cache(tmp_path / name)
    tensors = [sash.files.tensor_file.TensorFile(tmp_path / name) for name in ("plain", "drafted")]
    contents = [{name: file.read(name).tobytes() for name in file.tensors} for file in tensors]
    assert contents[0] == contents[1]


def test_drafts_stay_inside_a_budget_that_has_no_page_to_spare(folder):
    roomy, prompt = sash.LLM(folder, speculate=False, chunk_size=1), token_ids(70)
    expected = roomy.generate(prompt, max_tokens=200, **SAMPLED)
    budget = roomy.cache.bytes_needed(roomy.cache.cold(70), 269)
    llm = sash.LLM(folder, kv_budget=budget, chunk_size=1)
    script(llm, {tuple(prompt): expected.tokens})
    out = llm.generate(prompt, max_tokens=200, **SAMPLED)
    assert same(out, expected)
    assert out.stats.kv_bytes <= budget
    assert out.stats.accepted_tokens > 180


@pytest.mark.parametrize("reuse", [True, False])
def test_requests_that_take_turns_go_on_drafting(folder, monkeypatch, reuse):
    plain, prompts = sash.LLM(folder, speculate=False), [token_ids(n, seed=n) for n in (3, 9, 70)]
    expected = plain.generate_many(prompts, max_tokens=200, **SAMPLED)
    monkeypatch.setattr("sash.engine.scheduler.RESERVATION", 40)
    llm = sash.LLM(folder, reuse=reuse, kv_budget=plain.cache.groups.full_attention_bytes(300))
    replies = {tuple(p): out.tokens for p, out in zip(prompts, expected, strict=True)}
    script(llm, replies, lambda index: index % 17 == 0)
    preempt = llm.engine._scheduler.preempt = Mock(wraps=llm.engine._scheduler.preempt)
    outputs = llm.generate_many(prompts, max_tokens=200, **SAMPLED)
    assert all(map(same, outputs, expected))
    assert preempt.called
    assert all(out.stats.accepted_tokens > 150 for out in outputs)
    assert_pages_conserved(llm.cache)


def test_a_wrong_token_that_overflows_does_not_fail_the_request(folder):
    plain, prompt = sash.LLM(folder, speculate=False), [5, 6, 7]
    expected = plain.generate(prompt, max_tokens=20, **GREEDY)
    poison = min({*range(300)} - {*prompt, *expected.tokens})
    weights = load_file(file := folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.embed_tokens.weight"][poison] = float("inf")
    save_file(weights, folder / "poisoned")
    (folder / "poisoned").replace(file)
    llm = sash.LLM(folder)
    script(llm, {tuple(prompt): [*expected.tokens[:5], poison, *expected.tokens[6:]]})
    out = llm.generate(prompt, max_tokens=20, **GREEDY)
    assert same(out, expected)
    assert out.stats.drafted_tokens
    assert_pages_conserved(llm.cache)


def test_ctrl_c_at_any_line_of_drafting_leaves_the_engine_right(tiny):
    folder, prompt = tiny("mistral", num_hidden_layers=1), [1, 2, 3, 1, 2]
    llm = sash.LLM(folder, draft=folder)
    expected = sash.LLM(folder, speculate=False).generate(prompt, max_tokens=6, **GREEDY)
    for lines in count(0, 7):
        try:
            with ctrl_c_after(lines, "sash/engine/speculation", "sash/cache/manager"):
                llm.generate(prompt, max_tokens=6, **GREEDY)
            break
        except KeyboardInterrupt:
            assert same(llm.generate(prompt, max_tokens=6, **GREEDY), expected)
            assert_pages_conserved(llm.cache)
    assert lines > 200


def test_a_prediction_is_followed_again_after_an_edit(folder):
    llm, prompt = sash.LLM(folder), token_ids(20)
    options = {"seed": 0, "temperature": 3, "logit_bias": LETTERS, "max_tokens": 120}
    expected = sash.LLM(folder, speculate=False).generate(prompt, **options)
    text = expected.text
    for prediction in (expected.tokens, text, f"{text[:40]}edited{text[43:80]}{text[85:]}"):
        out = llm.generate(prompt, prediction=prediction, **options)
        assert same(out, expected)
        assert out.stats.accepted_tokens > 70
    with pytest.raises(sash.SashError, match="prediction: the token id 301"):
        llm.generate(prompt, prediction=[301])


def test_a_grammar_s_forced_tokens_are_drafted(folder):
    keys = ["sphinxofblackquartz", "judgemyvow"]
    schema = {"type": "object", "properties": {key: {"type": "boolean"} for key in keys}}
    schema |= {"required": keys, "additionalProperties": False}
    plain, llm = (sash.LLM(folder, speculate=on) for on in (False, True))
    usual = dict.fromkeys(range(4 + ord("a"), 5 + ord("z")), -100)  # no letter as a byte
    for seed in range(5):
        out, expected = (
            engine.generate([5], json_schema=schema, seed=seed, temperature=1, logit_bias=usual)
            for engine in (llm, plain)
        )
        assert same(out, expected)
        assert list(json.loads(out.text)) == keys
        assert out.stats.accepted_tokens >= 20


class Text:
    """As much of a request's state as a lookup reads."""

    def __init__(self, tokens, prompt_length):
        self.all, self.length = tokens, prompt_length

    def tokens(self, start, stop):
        return self.all[start:stop]


def hits(tokens, prompt_length):
    state = Text(tokens, prompt_length)
    lookup, right = Lookup(state), []
    for state.length in range(prompt_length, len(tokens)):
        guess = lookup.guess([])
        right.append(bool(guess) and guess.token == tokens[state.length])
    return right


def test_lookup_copies_through_replacements_insertions_and_deletions():
    source = token_ids(300)
    copy = [*source[:80], 7, *source[81:150], 8, 9, *source[150:220], *source[225:]]
    assert hits([*source, *copy], 300).count(False) <= 10


def test_lookup_costs_each_token_the_same_and_forgets_its_oldest_text(monkeypatch):
    monkeypatch.setattr("sash.engine.speculation.lookup.MAX_TEXT", 1024)
    short, long = (lines_run(lambda n=n: hits(token_ids(n), 10)) for n in (2000, 20_000))
    assert long <= 11 * short
    assert all(hits(token_ids(200) * 20, 10)[-1000:][i] for i in range(0, 1000, 50))


def test_lookup_reads_no_other_request(folder):
    llm, options = sash.LLM(folder), SAMPLED | {"max_tokens": 40, "top_k": 0, "temperature": 9}
    twins = llm.generate_many([[5], [5]], **options)
    again = llm.generate([5], **options)
    assert all(out.stats.accepted_tokens <= 2 for out in (*twins, again))


def test_drafting_stops_when_guesses_miss(folder, monkeypatch):
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)  # each row costs 8% of a step
    llm, prompt = sash.LLM(folder), token_ids(9)
    tokens = sash.LLM(folder, speculate=False).generate(prompt, max_tokens=400, **SAMPLED).tokens
    wrong = [abs(token - 1) for token in tokens]
    llm.engine.speculator.sources = [lambda state, _: Scripted(state, wrong, learns=True)]
    early, late = (llm.generate(prompt, max_tokens=n, **SAMPLED) for n in (200, 400))
    assert late.stats.drafted_tokens > 0
    assert late.stats.drafted_tokens == early.stats.drafted_tokens


@pytest.mark.parametrize(
    ("requests", "chance", "drafts"), [(1, 0.5, True), (4, 0.9, True), (32, 0.9, False)]
)
def test_a_guess_is_worth_a_row_only_in_a_small_batch(
    folder, monkeypatch, requests, chance, drafts
):
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)
    llm = sash.LLM(folder)
    llm.engine.speculator.sources = [lambda state, _: Scripted(state, [5] * 9, chance=chance)]
    outputs = llm.generate_many([[5]] * requests, max_tokens=9, **GREEDY)
    assert any(out.stats.drafted_tokens for out in outputs) == drafts


@pytest.mark.parametrize("free_rows", [1, 4, 16])
def test_the_cost_of_rows_is_learnt_through_noise_and_drift(free_rows):
    costs, rng, speed = StepCosts(), random.Random(0), 1

    def true(rows):
        return max(1, 0.3 + 0.7 * rows / free_rows)

    for _ in range(1500):
        rows, speed = rng.choice([1, 1, 2, 3, 4, 6, 8, 16, 32]), speed * rng.uniform(0.97, 1.03)
        costs.record(1, rows, speed * true(rows) * rng.choice([*[1] * 20, 0.9, 1.1, 5]))
    for rows in (2, 4, 8, 16, 32):
        assert costs.of_rows(rows) == pytest.approx(true(rows), rel=0.2)


def test_it_is_on_by_default_only_where_rows_repeat_to_the_bit(path, tiny):
    folder, prompt = tiny("mistral"), token_ids(12)
    llm, asked = sash.LLM(folder), sash.LLM(folder, speculate=True)
    assert (llm.engine.speculator is None) == (path in ("reference", "triton"))
    expected = llm.generate(prompt, max_tokens=6, **GREEDY)
    script(asked, {tuple(prompt): expected.tokens})
    out = asked.generate(prompt, max_tokens=6, **GREEDY)
    assert (out.tokens, out.stats.accepted_tokens) == (expected.tokens, 4)
