"""StreamingLLM, against a model that stores keys unrotated and numbers them within its cache."""

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import sash
import support
from sash import Window
from support import assert_matches, assert_pages_conserved, dense_attention, heads, token_ids


def simulated(folder, window):
    model = support.load_transformers(folder)
    rotary = model.model.rotary_emb

    def attend(module, q, k, v, *_, **__):
        outputs = []
        for i in range(q.shape[2]):
            kept = [j for j in range(i + 1) if j < window.first or i - j < window.size]
            cos, sin = type(rotary).forward(rotary, v, torch.arange(len(kept))[None])
            query, keys = apply_rotary_pos_emb(q[:, :, [i]], k[:, :, kept], cos, sin)
            outputs.append(dense_attention(query[:, :, -1:], keys, v[:, :, kept]).float())
        return torch.cat(outputs, dim=2).transpose(1, 2), None

    transformers.AttentionInterface.register("simulated", attend)
    model.set_attn_implementation("simulated")
    rotary.register_forward_hook(lambda _, __, turn: (turn[0] * 0 + 1, turn[1] * 0))
    return model


@pytest.mark.parametrize(
    ("window", "prompt", "new"),
    [
        (Window(8, first=4), 126, 4),
        pytest.param(Window(8, first=4), 30, 100, marks=pytest.mark.long),
        pytest.param(Window(70, first=67), 300, 40, marks=pytest.mark.long),
        pytest.param(Window(8), 130, 5, marks=pytest.mark.long),
    ],
    ids=repr,
)
def test_distances_are_counted_within_the_cache(path, tiny, window, prompt, new):
    folder = tiny("llama", max_position_embeddings=140, num_hidden_layers=2)
    llm = sash.LLM(folder, streaming=window, chunk_size=100)
    assert_matches(llm, simulated(folder, window), token_ids(prompt), new)


@pytest.mark.parametrize("layout", ["GG", "LG", "GL"])
@pytest.mark.parametrize(
    "window", [Window(1, first=4), Window(8, first=4), Window(70, first=67)], ids=repr
)
def test_it_is_the_same_warm_and_in_fixed_memory(tiny, layout, window):
    folder = tiny("gemma2", layout=layout, max_position_embeddings=140)
    warm = sash.LLM(folder, streaming=window, chunk_size=50)
    cold = sash.LLM(folder, streaming=window, chunk_size=7, reuse=False)
    text, options, outputs = token_ids(3000), {"max_tokens": 70, "ignore_eos": True}, []
    for prompt in (text[:30], text[:100], text[:900], text, [*text[:2700], 5], text[:500] + text):
        outputs.append(out := warm.generate(prompt, **options))
        assert out.logprobs == cold.generate(prompt, **options).logprobs
        assert_pages_conserved(warm.cache)
    if window.back:  # or there is no window to retain
        assert outputs[3].stats.reused_tokens >= 832
        assert outputs[4].stats.reused_tokens > 1800
    assert max(out.stats.kv_bytes for out in outputs) <= warm.cache.groups.full_attention_bytes(
        6 * 64
    )
    assert out.stats.lossy == (f"streaming {window.first}+{window.size}",)


def test_its_keys_never_reach_an_exact_engine(tiny, tmp_path):
    streaming, exact = (
        sash.LLM(tiny("llama"), streaming=Window(8, first=4)),
        sash.LLM(tiny("llama")),
    )
    streaming.generate(token_ids(200), max_tokens=1)
    streaming.save_cache(tmp_path / "cache")
    streaming.load_cache(tmp_path / "cache")
    with pytest.raises(sash.SashError, match="another model or setting"):
        exact.load_cache(tmp_path / "cache")
    assert exact.generate([1], max_tokens=1).stats.lossy == ()


@pytest.mark.parametrize(
    ("family", "window", "message"),
    [
        ("gpt_neo", Window(8), "needs rotary positions"),
        ("mistral", Window(8), "runs without end as it is"),
        ("llama", Window(4096, first=4), "more than the model's 4,096 positions"),
        ("llama", Window(8, ahead=1), "only a size and first"),
        ("llama", 8, "must be a Window"),
    ],
)
def test_what_cannot_stream_is_refused(tiny, family, window, message):
    with pytest.raises(sash.SashError, match=message):
        sash.LLM(tiny(family), streaming=window)


@pytest.mark.parametrize("window", [Window(8, first=4), Window(70, first=67)], ids=repr)
def test_a_rolling_cache_keeps_the_first_keys(path, window):
    q, k, v = heads(520, 2, 1)
    cache, sinks, outputs = sash.RollingCache(window), torch.randn(2), []
    for start, stop in ((0, 2), (2, 3), (3, 500), (500, 520)):
        outputs.append(cache.attend(*(x[:, :, start:stop] for x in (q, k, v)), sinks=sinks))
    cache.rewind(20)
    outputs[-1] = cache.attend(*(x[:, :, 500:] for x in (q, k, v)), sinks=sinks)
    expected = dense_attention(q, k, v, window.mask(520), sinks=sinks).float()
    torch.testing.assert_close(torch.cat(outputs, dim=2), expected)
