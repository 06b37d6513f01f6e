import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import sash
import support
from support import DTYPES, assert_matches, edited, load_transformers, token_ids, with_tokenizer

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("layout", ["LG", "GL", "LL", "LLGLL"])
@pytest.mark.long
def test_prompts_around_the_window_and_the_page(path, tiny, layout):
    folder = tiny("gemma2", layout=layout)
    llm, model = sash.LLM(folder), load_transformers(folder)
    for length in (1, 6, 7, 8, 9, 20, 63, 64, 65, 70, 71, 72, 400):
        assert_matches(llm, model, token_ids(length), 4)


@pytest.mark.parametrize("chunk_size", [1, 7, 8, 9, 16, 17, 1000])
@pytest.mark.long
def test_any_chunk_size_gives_one_pass(path, tiny, chunk_size):
    folder = tiny("gemma2", layout="LGL")
    llm = sash.LLM(folder, chunk_size=chunk_size)
    assert_matches(llm, load_transformers(folder), token_ids(400), 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_neo"])
def test_bits_do_not_depend_on_chunks_threads_or_scoring(native_path, tiny, family, dtype):
    prompt = token_ids(300)
    first = sash.LLM(tiny(family), dtype=dtype).generate(prompt, max_tokens=20, **GREEDY)
    scores = []
    for chunk_size, threads in ((1, 2), (7, 1), (65, 3), (512, 9)):
        torch.set_num_threads(threads)
        llm = sash.LLM(tiny(family), dtype=dtype, chunk_size=chunk_size)
        assert llm.generate(prompt, max_tokens=20, **GREEDY).logprobs == first.logprobs
        scores.append(llm.score(prompt + first.tokens))
        assert scores[-1] == scores[0]
    assert scores[0][-20:] == first.logprobs
    assert first.stats.kernel == native_path


def test_a_global_layer_does_not_inherit_the_window(path, tiny):
    llm, tokens = sash.LLM(tiny("gemma2", layout="LLLG")), token_ids(100)
    assert llm.score(tokens)[-1] != llm.score([tokens[0] ^ 1, *tokens[1:]])[-1]


def test_local_layers_reach_exactly_their_receptive_field(path, tiny):
    llm, tokens = sash.LLM(tiny("mistral")), token_ids(100)
    assert llm.spec.topology.receptive_field == 22
    before = llm.generate(tokens, max_tokens=1).logprobs
    for back, reaches in ((22, True), (23, False)):
        changed = tokens.copy()
        changed[-back] ^= 1
        assert (llm.generate(changed, max_tokens=1).logprobs != before) == reaches


@pytest.mark.parametrize("reuse", [False, True])
def test_an_all_local_model_does_the_same_work_in_the_same_cache_at_any_length(tiny, reuse):
    work, held = [], []
    for length in (10_000, 99_984):  # they end in the same slot of a page
        llm = sash.LLM(tiny("mistral"), reuse=reuse)
        out = llm.generate(
            token_ids(length),
            max_tokens=200,
            progress=lambda _, total: work.append(total),
            **GREEDY,
        )
        held.append((out.stats.kv_bytes, llm.cache.used_bytes))
    page = llm.cache.pool.page_bytes[0]
    assert work[0] == work[1]
    assert held[0] == held[1]
    if not reuse:
        assert (work[0], held[0]) == (22, (2 * page, 0))
    assert out.stats.full_kv_bytes > 1500 * page


def test_a_request_holds_its_window_and_chunk_plus_two_pages(tiny):
    llm = sash.LLM(tiny("gemma2", layout="LG", sliding_window=100), chunk_size=150)
    local_page, global_page = llm.cache.pool.page_bytes
    stats = llm.generate(token_ids(1000), max_tokens=25, **GREEDY).stats
    assert 16 * global_page < stats.kv_bytes <= 16 * global_page + (250 / 64 + 2) * local_page
    assert stats.full_kv_bytes == 16 * (local_page + global_page)


@pytest.mark.long
def test_nan_in_every_free_page_changes_nothing(path, tiny):
    llm = sash.LLM(
        tiny("gemma3_text"), dtype="bfloat16", chunk_size=33, kv_budget=1 << 21, reuse=False
    )
    expected = llm.generate(token_ids(400), max_tokens=70, **GREEDY).logprobs
    for storage in llm.cache.storage:
        torch.as_tensor(storage).view(torch.bfloat16).fill_(torch.nan)
    assert llm.generate(token_ids(400), max_tokens=70, **GREEDY).logprobs == expected


def test_score_never_holds_all_the_logits(tiny):
    llm = sash.LLM(tiny("mistral", vocab_size=20_000), chunk_size=4096)
    head, held, peaks = llm.engine.runner.logits, weakref.WeakSet(), []

    def logits(rows):
        held.add(made := head(rows))
        peaks.append(sum(len(block.values) for block in held))
        return made

    llm.engine.runner.logits = logits
    assert len(llm.score(token_ids(2000))) == 1999
    assert 50 <= max(peaks) <= 150  # rows
    assert llm.score([5]) == []


def scaled(tiny, folder, factors):
    weights = load_file(tiny("mistral") / "model.safetensors")
    for part, factor in factors.items():
        weights |= {name: weight * factor for name, weight in weights.items() if part in name}
    save_file(weights, edited(tiny("mistral"), folder) / "model.safetensors")
    return folder


def test_float16_survives_a_residual_stream_past_its_range(path, tiny, tmp_path):
    folder = scaled(tiny, tmp_path, {"down_proj": 5e4, "up_proj": 20})
    expected = support.scores(load_transformers(folder), token_ids(30))
    scores = sash.LLM(folder, dtype="float16").score(token_ids(30))
    torch.testing.assert_close(torch.tensor(scores), expected, atol=0.02, rtol=0)


def test_float16_overflow_is_an_error_and_never_a_token(path, tiny, tmp_path):
    llm = sash.LLM(scaled(tiny, tmp_path, {"v_proj": 5e4}), dtype="float16", reuse=False)
    for call in (llm.generate, llm.score):
        with pytest.raises(sash.SashError, match=r"logits are not finite.*bfloat16"):
            call(token_ids(30))
    assert llm.cache.used_bytes == 0


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "the prompt is empty"),
        ("", {}, "the prompt is empty"),
        ([1, 301], {}, "token id 301 at index 1 is outside the vocabulary of 301"),
        ([-1], {}, "token id -1 at index 0"),
        ([1.5], {}, "text or a list of token ids"),
        ([[1, 2]], {}, "text or a list of token ids"),
        (b"12345678", {}, "not bytes"),
        ("text", {}, "a text prompt needs a tokenizer"),
        ([1], {"stop": "x"}, "a stop string needs a tokenizer"),
        ([1] * 513, {}, "prompt of 513 tokens is too long: the model has 512 positions"),
        (
            [1] * 500,
            {"max_tokens": 14},
            "room for 13 new ones, not max_tokens=14: .* 512 positions",
        ),
        ([1], {"max_tokens": 10**30}, "room for 512 new ones"),
        ([1], {"max_tokens": 0}, "max_tokens must be a whole number of at least 1"),
        ([1], {"temperature": -1}, "temperature must be"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"temperature": 10**400}, "temperature must be"),
        ([1], {"repetition_penalty": 10**5000}, "repetition_penalty must be"),
        ([1], {"top_p": 1.5}, "top_p must be"),
        ([1], {"top_k": -1}, "top_k must be"),
        ([1], {"stop": [""]}, "none of them empty"),
        ([1], {"max_new_tokens": 3}, "there is no option max_new_tokens"),
    ],
)
def test_bad_requests_are_refused_before_any_work(tiny, prompt, options, message):
    llm, work = sash.LLM(tiny("gpt_neo")), []
    with pytest.raises(sash.SashError, match=message):
        llm.generate(prompt, progress=lambda *done: work.append(done), **options)
    assert not work
    assert len(llm.generate([1] * 500, **GREEDY).tokens) == 13


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"device": "tpu"},
        {"chunk_size": 0},
        {"device": "cuda:x"},
        {"kv_budget": 0},
        {"kv_budget": 1000},
        {"kv_budget": 2**60},
    ],
    ids=str,
)
def test_bad_engine_options_are_named(tiny, options):
    with pytest.raises(sash.SashError, match=next(iter(options))):
        sash.LLM(tiny("mistral"), **options)


def test_the_budget_is_checked_with_its_numbers(tiny):
    llm = sash.LLM(tiny("llama"), kv_budget=100_000)
    for call in (llm.generate, llm.score):
        with pytest.raises(sash.SashError, match="need 147,456 bytes, and kv_budget is 100,000"):
            call(token_ids(129))
    out = llm.generate(token_ids(120), **GREEDY)
    assert (len(out.tokens), out.finish_reason, out.stats.kv_bytes) == (9, "length", 98_304)


def test_an_interrupt_in_prefill_frees_the_pages(tiny):
    llm = sash.LLM(tiny("gemma2"), chunk_size=50, reuse=False)
    expected = llm.generate(token_ids(300), max_tokens=3).logprobs

    def interrupt(done, total):
        if done < total:
            assert llm.cache.used_bytes > 0
            raise KeyboardInterrupt

    for call in (llm.generate, llm.score):
        with pytest.raises(KeyboardInterrupt):
            call(token_ids(300), progress=interrupt)
        assert llm.cache.used_bytes == 0
    assert llm.generate(token_ids(300), max_tokens=3).logprobs == expected


def test_streams_interleave_and_free_their_pages_when_dropped(tiny, tmp_path):
    llm = sash.LLM(with_tokenizer(tiny("gemma2"), tmp_path), reuse=False)
    options = {"max_tokens": 150, "temperature": 1, "seed": 1, "ignore_eos": True}
    prompts = [token_ids(length) for length in (5, 70, 9)]
    first, second, dropped = (llm.stream(prompt, **options) for prompt in prompts)
    list(zip(first, second, strict=False))
    for stream, prompt in zip((first, second), prompts, strict=False):
        assert stream.finish().logprobs == llm.generate(prompt, **options).logprobs
    next(dropped)
    assert llm.cache.used_bytes > 0
    del dropped
    gc.collect()
    assert llm.cache.used_bytes == 0


def test_threads_may_share_an_engine(tiny):
    llm = sash.LLM(tiny("gemma2"), chunk_size=16)
    prompts = [token_ids(200, seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(llm.score, prompts)) == [llm.score(prompt) for prompt in prompts]
