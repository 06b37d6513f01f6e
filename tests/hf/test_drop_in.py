"""A model with Sash enabled gives what the same model gives with eager attention."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import AutoConfig, DynamicCache
from transformers.masking_utils import create_causal_mask

import sash
import support
from sash.hf.cache import RingLayer
from support import TINY, VOCABULARY, token_ids

SMALL = TINY["mistral"] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
FAMILIES = {
    "mistral": {},
    "gemma2": TINY["gemma2"],
    "gemma3_text": TINY["gemma3_text"],
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
    # Not in Sash's engine. phimoe does not pass its window to attention; llama4 attends in chunks.
    "phimoe": {"num_local_experts": 3},
    "llama4_text": {
        "attention_chunk_size": 8,
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
        "sliding_window": None,
        "no_rope_layer_interval": 2,
    },
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
each_family = pytest.mark.parametrize("family", FAMILIES)


def pair(family, kind=transformers.AutoModelForCausalLM, config=None, **overrides):
    config = config or SMALL | FAMILIES.get(family, {}) | overrides
    config = AutoConfig.for_model(family, **copy.deepcopy(config))
    stock = support.randomized(kind.from_config(config, attn_implementation="eager")).eval()
    return stock, sash.hf.enable(copy.deepcopy(stock))


def batch(length, rows=1):
    return torch.tensor([token_ids(length, seed) for seed in range(rows)])


def assert_generates_alike(models, ids, **options):
    options = {
        "max_new_tokens": 12,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    options.setdefault("attention_mask", torch.ones_like(ids))
    expected, found = (model.generate(ids, **options) for model in models)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, **CLOSE)
    return next((value for value in found.values() if isinstance(value, transformers.Cache)), None)


@each_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_generation(family, side):
    # On the right, the last pad must still see a token: backends differ on a row that sees none.
    real = torch.arange(21) < torch.tensor(
        [[3], [8], [21]] if side == "left" else [[17], [19], [21]]
    )
    mask = (real.flip(1) if side == "left" else real).long()
    cache = assert_generates_alike(pair(family), batch(21, 3), attention_mask=mask)
    assert all(isinstance(layer, RingLayer) for layer in cache.layers[:2])


def test_generation_on_each_path(path):
    assert_generates_alike(pair("gemma2"), batch(63), max_new_tokens=3)


@each_family
def test_logits_and_gradients_with_holes_and_with_packing(family):
    ids, mask = batch(90, 2), (torch.rand(2, 90) < 0.9).long()
    mask[:, 0] = 1
    packed = torch.cat([torch.arange(length) for length in (30, 1, 59)]).expand(2, -1)
    for inputs in ({"attention_mask": mask}, {"position_ids": packed, "use_cache": False}):
        found, real = [], inputs.get("attention_mask", mask * 0 + 1).bool()
        for model in pair(family):
            logits = model(ids, **inputs).logits[real]
            logits.square().mean().backward()
            found.append((logits, [weight.grad for weight in model.parameters()]))
        torch.testing.assert_close(*found, **CLOSE)


@each_family
@pytest.mark.parametrize(
    "form", ["as it comes", "mask of ones", "padded", "cu_seq_lens", "seq_idx", "no gradients"]
)
def test_packed_documents_do_not_see_each_other(family, form):
    stock, model = pair(family, attention_chunk_size=64) if "llama4" in family else pair(family)
    documents = [token_ids(length, length) for length in (30, 1, 1, 19)]
    collator = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=form == "cu_seq_lens", return_seq_idx=form == "seq_idx"
    )
    inputs = collator([{"input_ids": tokens} for tokens in documents])
    real = torch.ones(51, dtype=torch.bool)
    if form == "padded":  # before, between and after the documents
        real = torch.ones(57, dtype=torch.bool).index_fill(
            0, torch.tensor([0, 1, 2, 33, 55, 56]), 0
        )
        for key in ("input_ids", "position_ids", "labels"):
            inputs[key] = torch.ones(1, 57, dtype=torch.long).masked_scatter(real, inputs[key])
    if form in ("mask of ones", "padded"):
        inputs["attention_mask"] = real[None].long()
    with torch.set_grad_enabled(form != "no gradients"):
        logits = model(**inputs).logits[0, real]
    expected = torch.cat([stock(torch.tensor([tokens])).logits[0] for tokens in documents])
    torch.testing.assert_close(logits, expected, **CLOSE)
    if form != "no gradients":
        for output in (logits, expected):
            output.square().mean().backward()
        gradients = ([weight.grad for weight in m.parameters()] for m in (model, stock))
        torch.testing.assert_close(*gradients, **CLOSE)


def test_a_hole_in_the_padding_starts_no_document():
    ids, mask = batch(20)[:1], torch.ones(1, 20, dtype=torch.long).index_fill(1, torch.tensor(9), 0)
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)  # as generate makes them
    outputs = (model(ids, attention_mask=mask, position_ids=positions) for model in pair("mistral"))
    torch.testing.assert_close(*(output.logits[mask.bool()] for output in outputs), **CLOSE)


def test_cu_seq_lens_alone_part_the_documents():
    stock, model = pair("mistral")
    ids, ends = batch(20)[:1], torch.tensor([0, 12, 20], dtype=torch.int32)
    logits = model(ids, cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
    torch.testing.assert_close(logits[:, 12:], stock(ids[:, 12:]).logits, **CLOSE)
    with pytest.raises(sash.SashError, match="cu_seq_lens_k"):
        model(ids, cu_seq_lens_q=ends, cu_seq_lens_k=ends + 1)


@each_family
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 4},
        {"prefill_chunk_size": 17},
        {"cache_implementation": "static"},
        {"use_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_to_generate(family, options):
    assert_generates_alike(pair(family), batch(30).repeat(1, 2), **options)


@pytest.mark.parametrize("drafted", [3, 150])
def test_assisted_decoding_takes_back_any_draft(drafted):
    (stock, ours), (_, assistant) = pair("gemma2"), pair("gemma2", num_hidden_layers=2)
    assistant.generation_config.update(
        num_assistant_tokens=drafted,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0,
    )
    stop = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(136)])
    ids, options = batch(130), {"max_new_tokens": 200, "stopping_criteria": stop}
    found = ours.generate(ids, assistant_model=assistant, **options)
    assert found[0, :136].tolist() == stock.generate(ids, **options)[0].tolist()


@torch.no_grad()
def test_a_cache_rolls_grows_shrinks_and_can_be_copied():
    (stock, ours), ids = pair("gemma2"), batch(1500)
    cache, expected, sizes = DynamicCache(config=ours.config), stock(ids).logits, []
    start, name = 0, "cache" if hasattr(stock(ids[:, :1]), "cache") else "past_key_values"
    for stop in (700, 701, 1200, *range(1201, 1400, 3), 1500):
        logits = ours(ids[:, start:stop], **{name: cache}).logits
        torch.testing.assert_close(logits, expected[:, start:stop], **CLOSE)
        start, cache = stop, copy.deepcopy(cache)
        sizes.append(cache.layers[0].nbytes)
    assert max(sizes[:2] + sizes[3:-1]) <= 4 * 64 * 2 * 2 * 16 * 4 < sizes[2]


def test_modernbert_sees_both_ways(path):
    config = TINY["llama"] | {"local_attention": 8, "hidden_size": 64, "pad_token_id": 0}
    config |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    real = torch.arange(70) < torch.tensor([[70], [33]])
    models = pair("modernbert", transformers.AutoModelForMaskedLM, config)
    found = [model(batch(70, 2), attention_mask=real.long()).logits[real] for model in models]
    torch.testing.assert_close(*found, **CLOSE)


def test_an_image_is_a_block_that_sees_itself():
    config = TINY["gemma3"] | {"image_token_index": 300}
    ids = batch(30).clamp(max=299)
    ids[:, 10:14] = 300
    inputs = {"pixel_values": torch.randn(1, 3, 16, 16), "token_type_ids": (ids == 300).long()}
    found = [model(ids, **inputs).logits for model in pair("gemma3", config=config)]
    torch.testing.assert_close(*found, **CLOSE)


def test_a_pipeline(tiny, tmp_path):
    pipe = transformers.pipeline(
        "text-generation", str(support.with_tokenizer(tiny("gemma2"), tmp_path))
    )
    pipe.model.set_attn_implementation("eager")
    options = {"max_new_tokens": 20, "do_sample": False}
    expected = pipe("a b c d e f g h i j", **options)
    sash.hf.enable(pipe.model)
    assert pipe("a b c d e f g h i j", **options) == expected


def test_it_is_undone_and_touches_no_other_model():
    stock, ours = pair("gemma2")
    ours = pickle.loads(pickle.dumps(sash.hf.enable(ours)))
    assert stock.config._attn_implementation == "eager"
    for change in (
        lambda: sash.hf.enable(ours, cache=False),
        lambda: sash.hf.enable(ours).set_attn_implementation("eager"),
    ):
        change()
        cache = assert_generates_alike((stock, ours), batch(20))
        assert not any(isinstance(layer, RingLayer) for layer in cache.layers)


def test_whoever_would_read_past_the_ring_is_stopped():
    stock, ours = pair("diffllama", sliding_window=None)  # which rearranges its cached values
    with pytest.raises(sash.SashError, match="computes with its cached values"):
        ours.generate(batch(9), max_new_tokens=2)
    assert_generates_alike((stock, sash.hf.enable(ours, cache=False)), batch(9))
    cache = assert_generates_alike(pair("mistral"), batch(9))
    with pytest.raises(sash.SashError, match="no plain keys"):
        DynamicCache(cache)


def test_what_it_cannot_honour_is_refused():
    (_, model), ids = pair("mistral", attention_dropout=0.1), batch(9)

    def odd_keys(batch, head, query, key):
        return key % 2 == 1

    embeddings = torch.zeros(1, 9, 40)
    mask = create_causal_mask(model.config, embeddings, None, None)
    neo = transformers.AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gpt_neo", **TINY["gpt_neo"])
    )
    for call, message in [
        (lambda: model(ids, attention_mask=torch.zeros(1, 1, 9, 9)), "ready-made attention mask"),
        (lambda: model(ids, output_attentions=True), "output_attentions"),
        (lambda: model(ids, position_bias=torch.zeros(9, 9)), "position_bias"),
        (
            lambda: create_causal_mask(
                model.config, embeddings, None, None, and_mask_function=odd_keys
            ),
            "mask function test_what",
        ),
        (lambda: mask + 1, "computes with its attention mask"),
        (lambda: mask[..., :1], "computes with its attention mask"),
        (lambda: sash.hf.enable(neo), "GPTNeoForCausalLM has attention code of its own"),
        (lambda: sash.hf.enable(torch.nn.Linear(1, 1)), "not a transformers model"),
        (lambda: model.train()(ids), "dropout"),
    ]:
        with pytest.raises(sash.SashError, match=message):
            call()
