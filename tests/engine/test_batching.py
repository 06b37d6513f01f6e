"""Requests that share steps get what they would get alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import sash
import support
from sash.model.runner import ModelRunner
from support import (
    assert_pages_conserved,
    ctrl_c_after,
    load_transformers,
    token_ids,
    with_tokenizer,
)

SAMPLED = {"max_tokens": 70, "temperature": 1, "seed": 3, "ignore_eos": True}
PROMPTS = [token_ids(length, seed=length) for length in (1, 3, 300, 8, 9, 17, 64)]


def results(outputs):
    return [(out.text, out.tokens, out.logprobs, out.finish_reason) for out in outputs]


@pytest.fixture
def steps(monkeypatch):
    """The lengths of each step's chunks."""
    seen, submit = [], ModelRunner.submit

    def watching(runner, chunks, draws=()):
        seen.append([len(chunk.tokens) for chunk in chunks])
        return submit(runner, chunks, draws)

    monkeypatch.setattr(ModelRunner, "submit", watching)
    return seen


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_requests_join_and_leave_and_keep_their_bits(native_path, tiny, tmp_path, steps, dtype):
    folder = with_tokenizer(tiny("gemma3_text"), tmp_path)
    llm, options = (
        sash.LLM(folder, dtype=dtype, chunk_size=11, speculate=False),
        SAMPLED | {"stop": ["a", "k"]},
    )
    together = llm.generate_many(PROMPTS, **options)
    assert any(1 in step and max(step) > 1 for step in steps)  # prefill beside decode
    alone = sash.LLM(folder, dtype=dtype, reuse=False)
    assert results(together) == results(alone.generate(prompt, **options) for prompt in PROMPTS)
    assert len({len(out.tokens) for out in together}) > 2


def test_a_batch_matches_transformers(path, tiny):
    llm, model = sash.LLM(tiny("gemma2"), chunk_size=20), load_transformers(tiny("gemma2"))
    prompts, options = [PROMPTS[i] for i in (0, 5, 3, 6)], {"max_tokens": 4, "ignore_eos": True}
    for prompt, out in zip(prompts, llm.generate_many(prompts, **options), strict=True):
        expected = support.scores(model, prompt + out.tokens)[-4:].tolist()
        assert out.logprobs == pytest.approx(expected, abs=2e-5)


def test_a_request_that_needs_all_the_room_is_overtaken_only_while_it_must_wait_anyway(tiny, steps):
    alone = sash.LLM(tiny("llama"), reuse=False)
    llm = sash.LLM(
        tiny("llama"), speculate=False, kv_budget=alone.cache.groups.full_attention_bytes(370)
    )
    outputs = llm.generate_many(PROMPTS, **SAMPLED)
    # The prompt of 8 fills the room that the first two leave.
    assert [step for step in steps if max(step) > 1] == [[1, 3, 8], [300], [9, 17], [64]]
    assert results(outputs) == results(alone.generate(prompt, **SAMPLED) for prompt in PROMPTS)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("layout", ["G", "LG", "GLL"])
def test_a_request_that_outgrows_its_room_resumes_with_the_same_bits(
    tiny, steps, monkeypatch, layout, reuse
):
    folder, options = tiny("gemma2", layout=layout), SAMPLED | {"max_tokens": 330}
    prompts, alone = [PROMPTS[i] for i in (1, 3, 5)], sash.LLM(folder, reuse=False)
    expected = [alone.generate(prompt, **options) for prompt in prompts]
    monkeypatch.setattr("sash.engine.scheduler.RESERVATION", 40)
    steps.clear()
    llm = sash.LLM(
        folder, reuse=reuse, speculate=False, kv_budget=alone.cache.groups.full_attention_bytes(450)
    )
    assert results(llm.generate_many(prompts, **options)) == results(expected)
    assert len(steps[0]) == 3  # though their whole lengths do not fit together
    assert any(max(step) > 1 for step in steps[1:])  # one was read again
    assert_pages_conserved(llm.cache)


def test_long_requests_take_turns_at_the_places(tiny, steps, monkeypatch):
    monkeypatch.setattr("sash.engine.scheduler.RESERVATION", 10)
    monkeypatch.setattr("sash.engine.scheduler.MAX_RUNNING", 2)
    llm, prompts = sash.LLM(tiny("llama"), speculate=False), [[1], [2], [3]]
    together = llm.generate_many(prompts, **SAMPLED)
    # Each has one row in its first step. Later prefills are those of requests that resume.
    assert steps[:10] == [[1, 1]] * 10
    assert [max(step) > 1 for step in steps].index(True) < 20
    assert results(together) == results(llm.generate(prompt, **SAMPLED) for prompt in prompts)


def test_a_short_prompt_does_not_wait_for_a_long_one(tiny, steps):
    sash.LLM(tiny("llama"), chunk_size=20).generate_many(PROMPTS[2:5], max_tokens=2)
    assert steps[:4] == [[10, 8, 2], [13, 1, 7], [20, 1], [20]]


def test_a_stream_that_nobody_reads_does_not_block_the_others(tiny, tmp_path):
    folder = with_tokenizer(tiny("llama"), tmp_path)
    llm = sash.LLM(folder, kv_budget=sash.LLM(folder).cache.groups.full_attention_bytes(370))
    idle = llm.stream(PROMPTS[2], **SAMPLED)
    next(idle)
    assert len(llm.generate(PROMPTS[1], **SAMPLED).tokens) == 70
    assert results([idle.finish()]) == results([llm.generate(PROMPTS[2], **SAMPLED)])


def test_threads_share_steps(tiny, steps):
    llm = sash.LLM(tiny("gemma2"), chunk_size=16)
    options = SAMPLED | {"max_tokens": 200}
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: llm.generate(prompt, **options), PROMPTS))
    assert max(map(len, steps)) > 1
    assert results(together) == results(llm.generate(prompt, **options) for prompt in PROMPTS)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([[1], [2], []], "prompt 2: the prompt is empty"),
        ([[1], [999]], "prompt 1: the token id 999"),
        ([[1] * 513, [1]], "prompt 0: the prompt of 513 tokens is too long"),
        ([1, 2], "prompt 0: a prompt must be text or a list"),
        ("text", "takes a list of prompts"),
    ],
)
def test_a_bad_prompt_is_named_before_any_work(tiny, steps, prompts, message):
    llm = sash.LLM(tiny("gpt_neo"))
    with pytest.raises(sash.SashError, match=message):
        llm.generate_many(prompts)
    assert llm.generate_many([]) == steps == []


def test_ctrl_c_at_any_line_leaves_the_engine_right(tiny):
    llm = sash.LLM(tiny("gemma2", layout="LG"), chunk_size=100, kv_budget=400_000)
    prompts, options = [token_ids(200), token_ids(150), token_ids(300, 1)], {"max_tokens": 2}
    expected = results(llm.generate_many(prompts, **options))
    interrupted = 0
    for lines in range(1, 7000, 41):
        try:
            with ctrl_c_after(lines, "sash/cache", "sash/engine"):
                llm.generate_many(prompts, **options)
        except KeyboardInterrupt:
            interrupted += 1
        assert results(llm.generate_many(prompts, **options)) == expected
        assert_pages_conserved(llm.cache)
    assert interrupted > 100


def test_ctrl_c_at_any_line_gives_a_request_a_whole_last_update_or_an_error(tiny):
    llm = sash.LLM(tiny("mistral"), reuse=False)
    for lines in range(1, 260):
        llm.engine.add(*llm.inputs.text([[5, 6]], {"max_tokens": 1}))
        updates = []
        with suppress(KeyboardInterrupt), ctrl_c_after(lines, "sash/engine"):
            updates += llm.engine.step()
        updates += llm.engine.step()
        assert all(update.stats or update.error for update in updates)
        assert llm.engine.stats()[:2] == (0, 0)


def test_chat_many_gives_what_chat_would(load):
    llm, options = load("phi"), {"max_tokens": 9, "temperature": 1, "seed": 1}
    conversations = [[{"role": "user", "content": text * 90}] for text in "abc"]
    expected = [llm.chat(messages, **options).tokens for messages in conversations]
    assert [out.tokens for out in llm.chat_many(iter(conversations), **options)] == expected
    with pytest.raises(sash.SashError, match="conversation 1: messages must be a list"):
        llm.chat_many([conversations[0], "a"])
