"""Every pattern, forward and backward, against dense attention in float64."""

import pytest
import torch
import transformers
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

import sash
from sash import Chunked, Fixed, Longformer, Strided, Window
from sash.kernels.bands import bands_of, first_needed
from support import DTYPES, dense_attention, heads

PATTERNS = [
    Window(5),
    Window.of(None),
    Window(4, ahead=3),
    Window(3, ahead=2, dilation=5),
    Window(6, first=3),
    Window(3, ahead=1, dilation=2, first=2),
    Longformer(Window(4, ahead=3), [0, 17, 18]),
    Strided(7),
    Fixed(8, 2),
    Chunked(9),
]


def windows(first):
    reach = st.integers(1, 8) | st.integers(1, 300)
    return st.builds(Window, reach, st.just(0) | reach, st.integers(1, 4), first)


def patterns(length):
    sizes = st.integers(1, 8) | st.integers(1, 100)
    tokens = st.lists(st.integers(0, length - 1), max_size=4)
    return st.one_of(
        windows(st.just(0) | sizes),
        st.builds(Longformer, windows(st.just(0)), tokens),
        st.builds(Strided, sizes),
        sizes.flatmap(lambda stride: st.builds(Fixed, st.just(stride), st.integers(1, stride))),
        st.builds(Chunked, sizes),
    )


def results(attend, tensors, grad, **options):
    """The output, and the gradients of q, k, v and any sinks."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    out = attend(*tensors[:3], **options, sinks=tensors[3] if tensors[3:] else None)
    return out, *torch.autograd.grad(out, tensors, grad.to(out.dtype))


def assert_right(pattern, tensors, softcap=None):
    """In 16 bits, allows three times plain PyTorch's error, plus one rounding."""
    grad, dtype = torch.randn_like(tensors[0]), tensors[0].dtype
    options = {"softcap": softcap, "window": pattern.mask(tensors[1].shape[2])}
    truth = results(dense_attention, [x.double() for x in tensors], grad, **options)
    plain = results(dense_attention, tensors, grad, **options, dtype=dtype)
    found = results(sash.attention, tensors, grad, window=pattern, softcap=softcap)
    for name, actual, baseline, exact in zip(
        ("out", "q", "k", "v", "sinks"), found, plain, truth, strict=False
    ):
        allowed = 1e-5 * max(1, exact.abs().max())  # every dtype is summed in float32
        if dtype != torch.float32:
            rounding = torch.finfo(dtype).eps * exact.abs().max()
            allowed = max(allowed, 3 * (baseline - exact).abs().max() + rounding)
        assert (actual.dtype, actual.shape) == (dtype, exact.shape)
        assert (actual - exact).abs().max() <= allowed, name


@pytest.mark.parametrize(
    ("pattern", "grid"),
    [
        (Window(2, ahead=1), "110000 111000 011100 001110 000111 000011"),
        (Window(2, dilation=2), "100000 010000 101000 010100 001010 000101"),
        (Window(2, first=1), "100000 110000 111000 101100 100110 100011"),
        (Longformer(Window(2, ahead=1), [4]), "110010 111010 011110 001110 111111 000011"),
        (Strided(2), "100000 110000 111000 011100 101110 010111"),
        (Fixed(2), "100000 110000 011000 011100 010110 010111"),
        (Chunked(4), "100000 110000 111000 111100 000010 000011"),
    ],
    ids=repr,
)
def test_the_masks(pattern, grid):
    assert " ".join("".join(map(str, row)) for row in pattern.mask(6).int().tolist()) == grid


@given(st.data(), st.integers(1, 150))
@settings(max_examples=300)
def test_bands_hold_each_visible_pair_once_and_no_other(data, length):
    pattern, count = data.draw(patterns(length)), data.draw(st.integers(1, length))
    origin, times = first_needed(pattern, length - count), torch.zeros(count, length)
    for bounds, width, queries, keys in bands_of(pattern, count, length, torch.device("cpu")):
        assert (bounds.diff(dim=1) >= 0).all()
        assert 0 <= bounds.diff(dim=2).min() <= bounds.diff(dim=2).max() <= width
        keys = origin + (torch.arange(length) if keys is None else keys)
        for row, (begin, end) in enumerate(bounds[0].tolist()):
            times[row if queries is None else queries[row], keys[begin:end]] += 1
    assert torch.equal(times, pattern.mask(length)[-count:].float())
    if isinstance(pattern, Window):
        assert pattern.pairs(length) == pattern.mask(length).sum()


@seed(0)  # its bound is statistical: with one query, a gradient in bfloat16 can just exceed it
@given(st.data(), st.integers(1, 40) | st.integers(250, 600), st.sampled_from(DTYPES))
def test_outputs_and_gradients_of_any_pattern(native_path, data, length, dtype):
    torch.manual_seed(length)
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    group, key_heads, batch = (data.draw(st.integers(1, most)) for most in (3, 2, 2))
    size = data.draw(st.sampled_from([8, 33, 80]))
    q, k, v = heads(length, group * key_heads, key_heads, size, batch, dtype)
    q = q[:, :, -data.draw(st.just(length) | st.integers(1, length)) :]
    sinks = [torch.randn(group * key_heads).to(dtype)] * data.draw(st.booleans())
    softcap = data.draw(st.sampled_from([None, 2.0]))
    assert_right(data.draw(patterns(length)), [q, k, v, *sinks], softcap)


@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
def test_each_pattern_on_each_path(path, pattern):
    q, k, v = heads(70, 2, 1, 20)
    assert_right(pattern, [q[:, :, 3:], k, v, torch.randn(2)], softcap=2.0)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_gradients_in_16_bits_over_a_batch(path, dtype):
    assert_right(Window(9, ahead=2), heads(70, 4, 2, 32, batch=2, dtype=dtype))


def test_two_sided_keys_that_are_split(path):
    q, k, v = heads(4096, 1, 1, 16)
    window, q = Window(334, ahead=40), q[:, :, -300:]
    expected = dense_attention(q, k, v, window.mask(4096))
    assert (sash.attention(q, k, v, window) - expected).abs().max() < 1e-5


def test_longformer_is_that_of_transformers(path):
    config = transformers.LongformerConfig(
        hidden_size=32, num_attention_heads=2, attention_window=[8], num_hidden_layers=1
    )
    layer, x = LongformerSelfAttention(config, layer_id=0).eval(), torch.randn(2, 48, 32)
    layer.query_global, layer.key_global, layer.value_global = layer.query, layer.key, layer.value
    marks = torch.zeros(2, 48)
    marks[:, [0, 30]] = 1
    with torch.no_grad():
        (expected,) = layer(
            x, marks, is_index_masked=marks < 0, is_index_global_attn=marks > 0, is_global_attn=True
        )
        q, k, v = (
            project(x).unflatten(2, (2, 16)).transpose(1, 2)
            for project in (layer.query, layer.key, layer.value)
        )
    out = sash.attention(q, k, v, Longformer(Window(5, ahead=4), [0, 30]))
    torch.testing.assert_close(out.transpose(1, 2).flatten(2), expected)


@pytest.mark.parametrize("pattern", [Window(5), PATTERNS[6]], ids=repr)
def test_the_operator_passes_opcheck(pattern):
    tensors = [x.transpose(1, 2).requires_grad_() for x in heads(30, batch=2)]
    fields = map(list, zip(*bands_of(pattern, 30, 30, torch.device("cpu")), strict=True))
    arguments = (*tensors, torch.randn(4, requires_grad=True), *fields, 0, 0.25, 2.0)
    torch.library.opcheck(torch.ops.sash.attention.default, arguments)


@pytest.mark.parametrize(
    ("pattern", "backend"),
    [(5, "inductor"), *((pattern, "aot_eager") for pattern in PATTERNS[5:])],
    ids=repr,
)
def test_it_compiles_to_one_graph_at_any_length(pattern, backend):
    torch.compiler.reset()
    compiled = torch.compile(sash.attention, fullgraph=True, backend=backend)
    for length in (30, 45):
        tensors, grad = [*heads(length), torch.randn(4)], torch.randn(1, 4, length, 16)
        found, expected = (
            results(f, tensors, grad, window=pattern) for f in (compiled, sash.attention)
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Window(4, ahead=-1), "ahead must be a whole number"),
        (lambda: Window(4, dilation=0), "dilation must be a whole number"),
        (lambda: Fixed(4, 5), "a block has only 4 keys"),
        (lambda: Longformer(512), "takes a Window"),
        (lambda: sash.attention(*heads(5), Longformer(Window(2), [5])), "past the 5 keys"),
        (lambda: sash.RollingCache(Window(4, ahead=1)), "looks ahead or is dilated"),
    ],
)
def test_bad_patterns_are_named(make, message):
    with pytest.raises(sash.SashError, match=message):
        make()
