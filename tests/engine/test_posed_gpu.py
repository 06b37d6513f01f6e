"""The GPU path's own host code, on CPU tensors that pose as CUDA ones."""

from collections import Counter

import pytest
import torch

import sash
from posed_gpu import posed_gpu
from sash.kernels.torch_arrays import upload_array
from sash.kernels.triton.tiles import TILES
from support import assert_exact, heads, load_transformers, log_probs, token_ids

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="Triton compiles for the real GPU"
)

GREEDY = {"temperature": 0, "ignore_eos": True}
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 1, "ignore_eos": True}
PENALIZED = SAMPLED | {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {5: 1}}


def counted(posed, action):
    before = posed.counts.copy()
    action()
    return posed.counts - before


def decoding(llm, count, **options):
    """Its engine, some steps into the replies of so many prompts."""
    for request in llm.inputs.text([token_ids(2 + i) for i in range(count)], options):
        llm.engine.add(request)
    while any(update.prefilled for update in llm.engine.step()):
        pass
    llm.engine.step()
    return llm.engine


def test_the_double_counts_and_refuses(monkeypatch):
    with posed_gpu(monkeypatch) as posed:
        x = torch.ones(3, device="cuda")
        for waits in (x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], lambda: x[[0]]):
            assert counted(posed, waits)["sync"] == 1
        assert counted(posed, lambda: torch.ones(3).to("cuda")) == {"sync": 1}
        assert counted(posed, lambda: (x + x).view(1, 3)[0].exp_()) == {"launch": 2}
        with pytest.raises(AssertionError, match="mixes devices"):
            x + torch.ones(3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"layout": "LG"}),
        ("gpt_oss", {"layout": "LG"}),
        ("gemma4_text", {}),
    ],
)
def test_replayed_graphs_match_transformers(monkeypatch, tiny, family, options):
    folder, prompts = tiny(family, **options), [token_ids(length) for length in (62, 3, 9)]
    with posed_gpu(monkeypatch) as posed:
        monkeypatch.setattr("sash.kernels.triton.TritonKernels.proven", family != "gemma2")
        llm = sash.LLM(folder, chunk_size=40)
        outputs = llm.generate_many(prompts, max_tokens=5, **GREEDY)
        assert (llm.device, posed.counts["replay"] > 3) == ("cuda:0", True)
    for prompt, out in zip(prompts, outputs, strict=True):
        expected = log_probs(load_transformers(folder), prompt + out.tokens)[len(prompt) - 1 : -1]
        assert out.tokens == expected.argmax(1).tolist()
        assert out.logprobs == pytest.approx(expected.amax(1).tolist(), abs=2e-5)


def test_64_prompts_of_different_lengths_capture_at_most_8_graphs(monkeypatch, tiny):
    folder = tiny("gemma2", layout="LG")
    with posed_gpu(monkeypatch, computes=False) as posed:
        engine, sizes = sash.LLM(folder).engine, set()
        for index in range(64):
            options = GREEDY | {"max_tokens": 20 + 2 * index}
            engine.add(*engine.inputs.text([token_ids(1 + 5 * index, index)], options))
        while updates := engine.step():
            sizes.add(len(updates))
        assert sizes == set(range(1, 65))
        assert posed.counts["capture"] == 8


@pytest.mark.parametrize(
    "options", [GREEDY, SAMPLED, PENALIZED], ids=["greedy", "sampled", "biased"]
)
@pytest.mark.parametrize(("family", "count"), [("gemma2", 1), ("gemma2", 64), ("gpt_oss", 13)])
def test_a_decode_step_has_one_sync_and_one_replay(monkeypatch, tiny, family, count, options):
    folder = tiny(family, layout="LG")
    with posed_gpu(monkeypatch, computes=False) as posed:
        engine = decoding(sash.LLM(folder), count, max_tokens=99, **options)
        for _ in range(3):
            counts = counted(posed, engine.step)
            assert (counts["sync"], counts["replay"], counts["capture"]) == (1, 1, 0)
            assert counts["launch"] <= (40 if options is PENALIZED else 8)  # beside the graph


def test_the_next_step_is_queued_before_the_host_waits(monkeypatch, tiny):
    folder = tiny("mistral")
    with posed_gpu(monkeypatch, computes=False) as posed:
        llm = sash.LLM(folder)
        llm.generate([5], max_tokens=3, **GREEDY)  # its capture waits too
        engine, replays = llm.engine, []
        engine.add(*llm.inputs.text([[5, 6]], SAMPLED | {"max_tokens": 7}))
        engine.step()
        sync, replayed = posed.counts["sync"], posed.counts["replay"]
        while engine.step():
            replays.append(posed.counts["replay"] - replayed)
        assert (replays, posed.counts["sync"] - sync) == ([2, 3, 4, 5, 6, 6], 6)


def test_only_a_table_that_has_changed_is_sent(monkeypatch, tiny):
    folder, sent = tiny("gemma2", layout="GG"), []
    with posed_gpu(monkeypatch, computes=False):
        engine = decoding(sash.LLM(folder), 3, max_tokens=99, **GREEDY)
        monkeypatch.setattr(
            "sash.kernels.triton.device_tables.upload_array",
            lambda changes, device: sent.append(changes.shape[1]) or upload_array(changes, device),
        )
        for _ in range(80):
            engine.step()
    assert sent == [2, 2, 2]  # as each takes its second page


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "qwen2", "starcoder2", "gpt_neo"])
def test_a_dense_layer_is_at_most_10_launches(monkeypatch, tiny, family):
    def folder(layers):
        if family == "gpt_neo":
            return tiny(family, num_layers=layers, attention_types=[[["global"], layers]])
        if family in ("mistral", "starcoder2"):
            return tiny(family, num_hidden_layers=layers, sliding_window=512)
        return tiny(family, layout="G" * layers)

    launches, folders = [], [folder(2), folder(3)]
    with posed_gpu(monkeypatch, computes=False, processors=132) as posed:
        for model in folders:
            llm = sash.LLM(model, dtype="bfloat16")
            llm.generate([5, 6], max_tokens=1)
            both = counted(posed, lambda llm=llm: llm.generate([5, 6], max_tokens=2, **GREEDY))
            alone = counted(posed, lambda llm=llm: llm.generate([5, 6], max_tokens=1))
            launches.append((both - alone)["launch"] / 2)  # the warm-up, and the capture
    assert "_merge_splits" in dict(posed.kernels)
    assert launches[1] - launches[0] == 10


def test_decode_rows_keep_their_tile_beside_a_prompt(monkeypatch, tiny):
    folder = tiny("gemma2", layout="GG")
    with posed_gpu(monkeypatch, computes=False) as posed:
        engine = decoding(sash.LLM(folder, dtype="bfloat16"), 5, max_tokens=99, **GREEDY)
        engine.add(*engine.inputs.text([token_ids(300, 1)], GREEDY))
        engine.step()  # which was already queued
        posed.kernels.clear()
        assert counted(posed, engine.step)["sync"] == 3
    rows = Counter(options["ROWS"] for name, options in posed.kernels if name == "_attend")
    assert rows == {TILES["decode", 64][1].rows: 2, TILES["wide", 64][1].rows: 1}


def test_attention_reads_plain_tensors_in_place(monkeypatch):
    q, k, v = heads(200, batch=2, dtype=torch.float16)
    with posed_gpu(monkeypatch) as posed:
        on_device, outputs = [x.to("cuda") for x in (q, k, v)], []
        sash.attention(*(x[:, :, :1] for x in on_device))  # starts the path
        posed.kernels.clear()
        counts = counted(posed, lambda: outputs.append(sash.attention(*on_device, 50)))
        out = outputs[0].cpu()
    assert counts == {"launch": 1}
    assert [name for name, _ in posed.kernels] == ["_attend"]
    assert_exact(out, q, k, v, 50)


def test_if_triton_cannot_start_auto_says_so_and_takes_the_cpu(monkeypatch, tiny, caplog):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    folder = tiny("mistral")
    with posed_gpu(monkeypatch) as posed:
        posed.launch = fail
        assert sash.LLM(folder).device == "cpu"
        with pytest.raises(sash.SashError, match="Triton cannot start on cuda:0: Failed to find"):
            sash.LLM(folder, device="cuda")
    assert "runs on the CPU" in caplog.text
    assert "Failed to find C compiler" in caplog.text
