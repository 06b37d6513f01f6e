"""The deferred head changes no result. Its costs are fixed here, so nothing depends on a timing."""

import json
from itertools import count
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import chatting
import sash
from drafting import Scripted, always_ask_models, same, with_every_ending
from sash.engine.speculation import deferred
from sash.engine.speculation.costs import GuessTime, StepCosts
from sash.model import hot_tokens
from styles import STYLES
from support import assert_pages_conserved, ctrl_c_after, token_ids, with_tokenizer

SAMPLED = {"temperature": 1, "top_k": 64, "top_p": 0.95, "seed": 3, "ignore_eos": True}
PENALIZED = SAMPLED | {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "top_logprobs": 2}
LETTERS = dict.fromkeys(range(261, 287), 100)


@pytest.fixture
def folder(tiny, tmp_path):
    return with_tokenizer(tiny("gemma2", layout="LGL", sliding_window=64), tmp_path / "model")


@pytest.fixture
def hot_share(monkeypatch):
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)
    monkeypatch.setattr(GuessTime, "record", lambda *_: None)
    monkeypatch.setattr(deferred, "MAX_SECONDS", 1000)
    return lambda share: monkeypatch.setattr(hot_tokens, "FIRST_SHARE", share)


def deferring(folder, head_share=0.99, drafters=False, **options):
    """An engine that takes its head for that share of a step."""
    llm = sash.LLM(folder, **options)
    head = llm.engine.speculator.head
    head.layer_costs.seconds, head.head_costs.seconds = 1 - head_share, head_share
    if not drafters:
        llm.engine.speculator.sources = []
    return llm


@pytest.mark.parametrize("options", [{"temperature": 0, "ignore_eos": True}, SAMPLED, PENALIZED])
@pytest.mark.parametrize("engine", [{}, {"dtype": "bfloat16", "quantize": "int4"}], ids=str)
def test_a_head_that_is_all_hot_never_misses(native_path, folder, hot_share, options, engine):
    hot_share(1)
    llm, prompt = deferring(folder, **engine), token_ids(50)
    whole_head = llm.engine.runner.logits = Mock(wraps=llm.engine.runner.logits)
    out = llm.generate(prompt, max_tokens=150, **options)
    plain = sash.LLM(folder, speculate=False, **engine)
    assert same(out, plain.generate(prompt, max_tokens=150, **options))
    assert out.stats.accepted_tokens == out.stats.drafted_tokens
    assert whole_head.call_count <= 12


def test_any_mix_gives_what_plain_decoding_gives(folder, hot_share, monkeypatch):
    always_ask_models(monkeypatch)
    monkeypatch.setattr("sash.engine.scheduler.RESERVATION", 40)
    plain = sash.LLM(folder, speculate=False)
    tight = {"kv_budget": plain.cache.groups.full_attention_bytes(330), "chunk_size": 16}
    engines = [deferring(folder, **tight), deferring(folder, drafters=True, draft=folder)]
    engines.append(deferring(folder, drafters=True, reuse=False))
    preempt = engines[0].engine._scheduler.preempt = Mock(
        wraps=engines[0].engine._scheduler.preempt
    )
    accepted = []

    @settings(max_examples=60)
    @given(
        st.sampled_from(engines),
        st.sampled_from([0.01, 0.5, 0.9, 0.97]),
        st.sampled_from([SAMPLED, PENALIZED, SAMPLED | {"temperature": 0}, {"temperature": 3}]),
        st.sampled_from([{}, {"logit_bias": {299: 100}}, {"logit_bias": LETTERS, "stop": "e"}]),
        st.lists(st.integers(1, 140), min_size=1, max_size=10),
        st.integers(1, 90),
        st.integers(0, 9),
    )
    def check(llm, share, options, steering, lengths, max_tokens, seed):
        hot_share(share)
        options = options | steering | {"max_tokens": max_tokens, "seed": seed}
        prompts = [token_ids(length, seed) for length in lengths]
        outputs = llm.generate_many(prompts, **options)
        assert all(map(same, outputs, plain.generate_many(prompts, **options)))
        assert_pages_conserved(llm.cache)
        accepted.extend((out.stats.accepted_tokens, out.stats.drafted_tokens) for out in outputs)

    check()
    right, drafted = map(sum, zip(*accepted, strict=True))
    assert 500 < right < drafted
    assert preempt.called


def test_a_wrong_draft_is_mended_before_the_whole_head_runs(folder, hot_share):
    hot_share(1)
    llm, prompt, options = deferring(folder), token_ids(60), SAMPLED | {"max_tokens": 120}
    expected = sash.LLM(folder, speculate=False).generate(prompt, **options)
    llm.engine.speculator.sources = [
        lambda state, _: Scripted(state, expected.tokens, lambda index: index % 5 == 0, 0.8)
    ]
    layers = llm.engine.runner.hidden = Mock(wraps=llm.engine.runner.hidden)
    out = llm.generate(prompt, **options)
    assert same(out, expected)
    assert out.stats.accepted_tokens > 105  # the script has 96 right
    assert layers.call_count < 60


def test_a_reply_ends_among_unchecked_tokens_as_it_would_outside(folder, hot_share):
    hot_share(1)
    plain, llm, prompt = sash.LLM(folder, speculate=False), deferring(folder), token_ids(50)
    options = {"seed": 0, "temperature": 2, "logit_bias": LETTERS, "max_tokens": 30}
    outputs = list(with_every_ending(llm, plain, prompt, options))
    assert max(out.stats.accepted_tokens for out in outputs) > 10


@pytest.mark.parametrize("share", [0.01, 1])
def test_guesses_follow_a_grammar(folder, hot_share, share):
    hot_share(share)
    schema = {"type": "array", "items": {"enum": ["sash", "cord", 7]}, "minItems": 9, "maxItems": 9}
    plain, llm = sash.LLM(folder, speculate=False), deferring(folder)
    for seed in range(4):
        options = {"json_schema": schema, "seed": seed, "temperature": 1}
        out = llm.generate([5], **options)
        assert same(out, plain.generate([5], **options))
        assert len(json.loads(out.text)) == 9
        assert share < 1 or out.stats.accepted_tokens == out.stats.drafted_tokens > 10


@pytest.mark.parametrize("style", ["qwen", "harmony"])
def test_so_do_required_calls_and_a_thinking_budget(tiny, tmp_path, hot_share, style):
    hot_share(0.9)
    weights = tiny("mistral", vocab_size=chatting.VOCABULARY, max_position_embeddings=4096)
    folder = chatting.save_chat_model(weights, tmp_path, STYLES[style])
    plain, llm = sash.LLM(folder, speculate=False), deferring(folder, drafters=True)
    options = {"tools": chatting.TOOLS, "tool_choice": "required", "thinking_token_budget": 9}
    for seed in range(4):
        options |= {"seed": seed, "temperature": 1, "max_tokens": 200}
        out, expected = (engine.chat([chatting.user("a")], **options) for engine in (llm, plain))
        assert (out.tokens, out.logprobs, out.text) == (
            expected.tokens,
            expected.logprobs,
            expected.text,
        )
        assert out.stats.accepted_tokens > len(out.tokens) / 3


def test_no_unchecked_key_is_retained_or_saved(folder, hot_share, tmp_path):
    hot_share(0.6)
    plain, llm, prompt = sash.LLM(folder, speculate=False), deferring(folder), token_ids(100)
    contents = []
    for engine in (plain, llm):
        out = engine.generate(prompt, max_tokens=200, **SAMPLED)
        engine.save_cache(tmp_path / "cache")
        file = sash.files.tensor_file.TensorFile(tmp_path / "cache")
        contents.append({name: file.read(name).tobytes() for name in file.tensors})
    assert contents[0] == contents[1]
    assert 100 < out.stats.accepted_tokens < out.stats.drafted_tokens


def test_a_wrong_guess_that_overflows_does_not_fail_the_request(folder, hot_share, monkeypatch):
    hot_share(0.01)
    monkeypatch.setattr(hot_tokens, "MAX_ADDED_SHARE", 0)  # so token 0 is guessed for each letter
    prompt, options = [5], SAMPLED | {"max_tokens": 12, "logit_bias": LETTERS | {0: 50}}
    weights = load_file(file := folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.embed_tokens.weight"][0] = float("inf")
    save_file(weights, folder / "poisoned")
    (folder / "poisoned").replace(file)
    expected = sash.LLM(folder, speculate=False).generate(prompt, **options)
    llm = deferring(folder)
    preempt = llm.engine._scheduler.preempt = Mock(wraps=llm.engine._scheduler.preempt)
    assert same(llm.generate(prompt, **options), expected)
    assert preempt.called


def test_ctrl_c_at_any_line_of_a_run_leaves_the_engine_right(tiny, hot_share):
    hot_share(0.8)
    folder, options = tiny("mistral", num_hidden_layers=1), SAMPLED | {"max_tokens": 7}
    llm = deferring(folder)
    expected = sash.LLM(folder, speculate=False).generate([1, 2], **options)
    for lines in count(0, 5):
        try:
            with ctrl_c_after(lines, "sash/engine/speculation", "sash/model/hot_tokens"):
                llm.generate([1, 2], **options)
            break
        except KeyboardInterrupt:
            assert same(llm.generate([1, 2], **options), expected)
            assert_pages_conserved(llm.cache)
    assert lines > 200


@pytest.mark.parametrize(("head_share", "defers"), [(0.7, True), (0.2, True), (0.02, False)])
def test_it_is_deferred_only_where_that_pays(folder, hot_share, head_share, defers):
    hot_share(1)
    out = deferring(folder, head_share).generate([5], max_tokens=100, **SAMPLED)
    assert (out.stats.drafted_tokens > 50) == defers


def test_it_is_given_up_while_guesses_miss(folder, hot_share):
    hot_share(0.01)
    options = {"temperature": 100, "seed": 0, "ignore_eos": True}
    early, late = (deferring(folder, 0.5).generate([5], max_tokens=n, **options) for n in (99, 400))
    assert 0 < early.stats.drafted_tokens == late.stats.drafted_tokens


def test_a_stream_waits_no_longer_than_the_limit(folder, hot_share, monkeypatch):
    """Here each pass takes a second, and the limit is six and a half."""
    hot_share(1)
    llm = deferring(folder)
    layers = llm.engine.runner.hidden = Mock(wraps=llm.engine.runner.hidden)
    monkeypatch.setattr(deferred, "perf_counter", lambda: layers.call_count)
    monkeypatch.setattr(deferred, "MAX_SECONDS", 6.5)
    llm.engine.add(*llm.inputs.text([[5]], SAMPLED | {"max_tokens": 60}))
    assert 4 <= max(len(update.tokens) for _ in range(8) for update in llm.engine.step()) <= 6


def test_only_a_few_requests_hold_hot_tokens(folder, hot_share):
    llm, options = deferring(folder), SAMPLED | {"max_tokens": 500}
    for running in range(1, 12):
        llm.engine.add(*llm.inputs.text([[running]], options))
        llm.engine.step()
        hot = [r.frontier.hot for r in llm.engine.speculator._requests.values() if r.frontier.hot]
        assert len(set(hot)) == (running if running <= deferred.MAX_HOT else 0)
