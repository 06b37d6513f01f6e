"""A warm answer is the cold one, to the bit."""

import random
from unittest.mock import Mock

import pytest

import sash
from drafting import same, script
from sash.model.runner import ModelRunner
from support import (
    assert_matches,
    assert_pages_conserved,
    load_transformers,
    token_ids,
    with_tokenizer,
)

GREEDY = {"temperature": 0, "ignore_eos": True}
LAYOUTS = ["LLL", "LGLG", "LLLLLGLL"]


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each step."""
    counts, submit = [], ModelRunner.submit

    def counting(runner, chunks, draws=()):
        counts.append(sum(len(chunk.tokens) for chunk in chunks))
        return submit(runner, chunks, draws)

    monkeypatch.setattr(ModelRunner, "submit", counting)
    return counts


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("window", "dtype"), [(40, "float32"), (100, "bfloat16")])
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_turns_edits_branches_drafts_and_cancellations(
    tiny, tmp_path, layout, window, dtype, seed
):
    folder = with_tokenizer(tiny("gemma2", layout=layout, sliding_window=window), tmp_path)
    cold, rng = sash.LLM(folder, dtype=dtype, reuse=False, speculate=False), random.Random(seed)
    budget = cold.cache.groups.full_attention_bytes(1100)
    llm = sash.LLM(folder, dtype=dtype, kv_budget=budget, chunk_size=rng.choice([37, 128, 200]))
    llm.generate_many([token_ids(300, seed=n) for n in range(20)], max_tokens=1)  # fills it
    evict = llm.cache.prefixes.evict_until = Mock(wraps=llm.cache.prefixes.evict_until)
    conversations, streams, reused, accepted = [[]], [], 0, []
    replies = {}  # every position of a draft is the wrong one in its turn
    if seed:  # and otherwise the default drafters guess
        script(llm, replies, lambda index: (index + period) % (2 + period % 33) == 0)

    def variation():
        old = rng.choice(conversations[-4:])
        kept = rng.choice(
            [len(old), len(old), rng.randint(0, len(old)), max(0, len(old) - rng.randint(0, 130))]
        )
        tokens = old[:kept] + token_ids(rng.choice([0, 1, 64, rng.randint(1, 400)]), rng.random())
        prompt = tokens[:900] or [1]
        replies[tuple(prompt)] = cold.generate(prompt, **options).tokens
        return prompt

    def check(prompt, options, out):
        expected = cold.generate(prompt, **options)
        assert same(out, expected)
        accepted.append(out.stats.accepted_tokens)
        conversations.append(prompt + out.tokens)
        return out.stats.reused_tokens

    def interrupt(done, total):
        raise KeyboardInterrupt

    for period in range(60):  # noqa: B007 (the script reads it)
        options = {"max_tokens": rng.choice([1, 5, 70]), "seed": 1, "top_k": 9, "ignore_eos": True}
        options |= rng.choice([{}, {}, {"temperature": 0}, {"stop": "a"}, {"stop_token_ids": [9]}])
        move = rng.choice(["one", "one", "many", "open", "finish", "cancel", "interrupt"])
        if move in ("one", "many"):
            prompts = [variation() for _ in range(1 if move == "one" else 4)]
            for prompt, out in zip(prompts, llm.generate_many(prompts, **options), strict=True):
                reused += check(prompt, options, out)
        elif move == "open":
            stream = llm.stream(prompt := variation(), **options)
            next(stream, None)
            streams.append((prompt, options, stream))
        elif move == "interrupt":
            with pytest.raises(KeyboardInterrupt):
                llm.generate(prompt := variation(), progress=interrupt, **options)
            conversations.append(prompt)
        elif streams:
            prompt, options, stream = streams.pop(rng.randrange(len(streams)))
            stream.close() if move == "cancel" else check(prompt, options, stream.finish())
        assert_pages_conserved(llm.cache)
    assert reused > 500
    assert evict.called
    assert sum(accepted) > 100 or not seed
    for *_, stream in streams:
        stream.close()
    llm.clear_cache()
    assert llm.cache.used_bytes == 0


def test_warm_answers_match_transformers(path, tiny):
    folder = tiny("gemma2", layout="LGL")
    llm, model, first = sash.LLM(folder), load_transformers(folder), token_ids(400)
    llm.generate(first, max_tokens=1)
    for prompt in ([*first, 5], [*first[:130], 5]):  # from a retained window, and by a replay
        assert llm.generate(prompt, max_tokens=1).stats.reused_tokens > 40
        assert_matches(llm, model, prompt, 2)


@pytest.mark.parametrize("layout", ["LG", "GL", "LLGLL"])
def test_prompts_sent_again_cut_short_or_changed_around_page_ends(native_path, tiny, fed, layout):
    folder = tiny("gemma2", layout=layout, sliding_window=16)
    llm, cold = (sash.LLM(folder, reuse=reuse, speculate=False) for reuse in (True, False))
    base = token_ids(256)
    llm.generate(base, max_tokens=140, **GREEDY)
    changed = [[*base[:at], base[at] ^ 1, *base[at + 1 :]] for at in (255, 254, 252, 240, 192, 191)]
    for prompt in (base, *changed, *(base[:n] for n in (193, 192, 191, 129, 65, 64, 1, 1))):
        fed.clear()
        expected = cold.generate(prompt, max_tokens=3, **GREEDY)
        cold_work = sum(fed)
        out = llm.generate(prompt, max_tokens=3, **GREEDY)
        assert out.logprobs == expected.logprobs
        assert out.stats.reused_tokens == 2 * cold_work - sum(fed)
        assert out.stats.reused_tokens >= len(prompt) - 3 * 64


def test_a_page_with_the_same_tokens_after_other_ones_is_not_reused(tiny):
    llm, tokens = sash.LLM(tiny("gemma2")), token_ids(300)
    llm.generate(tokens, max_tokens=1)
    assert llm.generate([tokens[0] ^ 1, *tokens[1:]], max_tokens=1).stats.reused_tokens == 0


def test_an_interrupted_prefill_is_not_lost(tiny):
    llm = sash.LLM(tiny("gemma2", layout="LG"), chunk_size=200)

    def interrupt(done, total):
        if done > 500:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.generate(token_ids(2000), progress=interrupt)
    assert llm.generate(token_ids(2000), max_tokens=1).stats.reused_tokens == 576


@pytest.mark.parametrize("full", [False, True])
def test_a_common_prefix_is_computed_once(tiny, fed, full):
    folder = tiny("gemma2", layout="LGLL", sliding_window=100)
    llm = sash.LLM(folder, chunk_size=100, kv_budget=3_000_000)
    llm.generate_many([token_ids(300, seed=-n) for n in range(20, 50) if full], max_tokens=1)
    assert (llm.cache.used_bytes > 2_900_000) == full
    fed.clear()
    prompts = [token_ids(640) + token_ids(90 * n, seed=n) for n in range(5, 0, -1)]
    outputs = llm.generate_many(prompts, max_tokens=1)
    assert [out.stats.reused_tokens for out in outputs] == [0, 640, 640, 640, 640]
    assert sum(fed) == 640 + 90 * 15


def test_sequences_that_share_a_prefix_run_together_in_the_room_of_one(tiny, fed):
    folder = tiny("llama")
    budget = sash.LLM(folder).cache.groups.full_attention_bytes(640 + 4 * 64)
    prompts = [[*token_ids(640), n] for n in range(4)]
    sash.LLM(folder, kv_budget=budget, speculate=False).generate_many(
        prompts, max_tokens=20, **GREEDY
    )
    assert fed.count(4) >= 18
