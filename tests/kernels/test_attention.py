import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sash
from support import DTYPES, assert_exact, dense_attention, heads


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=30)
@given(
    length=st.integers(1, 600),
    queries=st.integers(1, 600),
    window=st.none() | st.integers(1, 20) | st.integers(60, 300),
    group=st.sampled_from([1, 2, 3, 5, 12]),
    key_heads=st.integers(1, 2),
    size=st.sampled_from([16, 20, 33, 64, 80]),
    batch=st.integers(1, 2),
    softcap=st.sampled_from([None, 2.0, 50.0]),
    with_sinks=st.booleans(),
)
def test_matches_dense_attention(
    path, dtype, length, queries, window, group, key_heads, size, batch, softcap, with_sinks
):
    q, k, v = heads(length, group * key_heads, key_heads, size, batch, dtype)
    q = q[:, :, -queries:]
    options = {"softcap": softcap, "sinks": torch.randn(q.shape[1]) if with_sinks else None}
    assert_exact(sash.attention(q, k, v, window, **options), q, k, v, window, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [96, 128, 256, 512])
def test_large_heads(path, dtype, size):
    q, k, v = heads(300, 2, 1, size, dtype=dtype)
    assert_exact(sash.attention(q, k, v, 70, scale=0.03), q, k, v, 70, scale=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)  # the two key layouts
@pytest.mark.parametrize("window", [1, 2, 4, 15, 16, 17, 63, 64, 65, 255, 256, 257, None])
def test_zero_queries_and_one_hot_values_return_the_mask(path, dtype, window):
    length = 400
    q, k, _ = heads(length, 3, 1, length, dtype=dtype)
    out = sash.attention(q * 0, k, torch.eye(length, dtype=dtype)[None, None], window)
    mask = torch.ones(length, length).tril().triu(1 - (window or length)).bool()
    assert torch.equal(out != 0, mask.expand_as(out))


@pytest.mark.parametrize("window", [62, 63, 64, 65])
def test_the_mask_is_exact_where_a_window_ends_at_a_key_tile_s_edge(path, window):
    q, k, _ = heads(100, 1, 1, 100)
    out = sash.attention(q[:, :, -2:] * 0, k, torch.eye(100)[None, None], window)
    assert torch.equal(out[0, 0] != 0, torch.ones(100, 100).tril().triu(1 - window).bool()[-2:])


def test_a_row_ignores_the_key_just_outside_its_window_and_follows_the_next(path):
    q, k, v = heads(12)
    before = sash.attention(q, k, v, sash.Window(4))
    for row in range(4, 12):
        for back, follows in ((4, False), (3, True)):
            changed = k.clone()
            changed[:, :, row - back] += 1
            after = sash.attention(q, changed, v, sash.Window(4))
            assert torch.equal(after[:, :, row], before[:, :, row]) != follows


def test_a_soft_cap_bounds_huge_scores(path):
    q = torch.ones(1, 1, 1, 16)
    k = torch.tensor([10_000.0, -10_000.0]).view(1, 1, 2, 1).expand(1, 1, 2, 16) / 16
    v = torch.eye(2, 16)[None, None]
    # A sink of the same logit halves a key's weight, which shows the score itself.
    high = sash.attention(q, k, v, scale=1, softcap=50, sinks=torch.tensor([50.0]))
    low = sash.attention(
        q, k[:, :, 1:], v[:, :, 1:], scale=1, softcap=50, sinks=torch.tensor([-50.0])
    )
    assert high[0, 0, 0, :2].tolist() == pytest.approx([0.5, 0], abs=1e-5)
    assert low[0, 0, 0, :2].tolist() == pytest.approx([0, 0.5], abs=1e-5)


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize(("window", "length"), [(8, 256), (8, 260), (2048, 2048)])
def test_a_sink_counts_once_however_the_keys_are_split(path, threads, window, length):
    torch.set_num_threads(threads)
    q, k = torch.zeros(1, 1, 1, 16), torch.ones(1, 1, length, 16)
    out = sash.attention(q, k, k, window, sinks=torch.zeros(1))
    torch.testing.assert_close(out, torch.full_like(q, window / (window + 1)), atol=2e-6, rtol=0)


@pytest.mark.parametrize("sink", [-torch.inf, -1e4, 1e4])
def test_extreme_sinks_and_scores_stay_finite(path, sink):
    q, k, v = heads(300)
    sinks = torch.full((4,), sink)
    out = sash.attention(q.round(), k.round(), v, 280, scale=64, sinks=sinks)
    assert_exact(out, q.round(), k.round(), v, 280, scale=64, sinks=sinks)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_in_a_visible_key_is_not_hidden(path, dtype):
    q, k, v = heads(300, dtype=dtype)
    k[:, :, 250, 3] = torch.nan
    poisoned = sash.attention(q, k, v, 10).isnan().all(dim=(0, 1, 3))
    assert poisoned.nonzero().flatten().tolist() == list(range(250, 260))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_window_of_one_returns_every_16_bit_value(path, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    usable = values.isfinite() & (values.abs() > torch.finfo(torch.float32).tiny)
    v = torch.where(usable, values, 0).view(1, 1, -1, 64)
    assert torch.equal(sash.attention(v * 0, v * 0, v, 1), v)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [9, 300, None])
def test_bits_do_not_depend_on_threads_query_count_or_batch(native_path, dtype, window):
    q, k, v = heads(800, 3, 1, 32, batch=2, dtype=dtype)
    options = {"softcap": 20.0, "sinks": torch.randn(3)}
    whole = sash.attention(q, k, v, window, **options)
    for threads in (1, 3, 16):
        torch.set_num_threads(threads)
        for start, stop in ((799, 800), (512, 513), (250, 262), (33, 700)):
            part = sash.attention(
                q[1:, :, start:stop], k[1:, :, :stop], v[1:, :, :stop], window, **options
            )
            assert torch.equal(part, whole[1:, :, start:stop])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_keys_before_the_window_are_never_read(native_path, dtype):
    q, k, v = heads(300, dtype=dtype)
    expected = sash.attention(q[:, :, -1:], k, v, 41)
    k[:, :, :-41] = v[:, :, :-41] = torch.nan
    assert torch.equal(sash.attention(q[:, :, -1:], k, v, 41), expected)


def test_any_strides_give_the_same_result(path):
    q, k, v = heads(70, batch=2)
    expected = sash.attention(q, k, v, 9)
    for order in ((0, 2, 1, 3), (3, 2, 1, 0), (2, 0, 1, 3)):
        back = [order.index(axis) for axis in range(4)]
        scrambled = [x.permute(order).contiguous().permute(back) for x in (q, k, v)]
        torch.testing.assert_close(sash.attention(*scrambled, 9), expected)
    shared = k[:1, :1].expand_as(k)
    assert_exact(sash.attention(q, shared, shared, 9), q, shared, shared, 9)


def test_a_very_large_output_is_right(native_path):
    q, k, v = heads(4100, 32, 1, 64)
    out = sash.attention(q, k, v, 3)
    assert out.nbytes > 32 << 20
    assert_exact(out[:, :, -9:], q[:, :, -9:], k, v, 3)


def test_no_queries_give_no_rows(path):
    q, k, v = heads(5)
    assert sash.attention(q[:, :, :0], k, v, 2).shape == (1, 4, 0, 16)


def test_torch_defaults_and_modes_do_not_matter(path):
    q, k, v = heads(20)
    expected = dense_attention(q, k, v, 3).float()
    with torch.no_grad():
        out = sash.attention(q.clone().requires_grad_(), k, v, 3)
    torch.testing.assert_close(out, expected)
    with torch.inference_mode():
        torch.testing.assert_close(sash.attention(q * 1, k * 1, v * 1, 3), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: {"window": 0}, "window must be a whole number of at least 1"),
        (lambda q, k, v: {"q": q[0]}, r"q must be \[batch, heads, tokens, head_dim\]"),
        (lambda q, k, v: {"v": v[:, :, :4]}, "k and v must have one shape"),
        (lambda q, k, v: {"q": q.repeat(2, 1, 1, 1)}, "one batch size"),
        (lambda q, k, v: {"q": q[..., :8]}, "one head size"),
        (lambda q, k, v: dict.fromkeys("qkv", torch.zeros(1, 1, 1, 513)), "from 1 to 512"),
        (lambda q, k, v: {"q": q[:, :3]}, "multiple of the key heads"),
        (lambda q, k, v: {"k": k[:, :, :4], "v": v[:, :, :4]}, "cannot outnumber the keys"),
        (lambda q, k, v: {"k": k.half()}, "must share one dtype"),
        (lambda q, k, v: dict.fromkeys("qkv", q.double()), "among float32, bfloat16, float16"),
        (lambda q, k, v: {"k": k.to("meta")}, "k is on the device meta"),
        (lambda q, k, v: {"v": v.numpy()}, "v must be a tensor"),
        (lambda q, k, v: {"sinks": torch.zeros(2)}, "one for each query head"),
        (lambda q, k, v: {"scale": float("nan")}, "scale must be a finite number above 0"),
        (lambda q, k, v: {"softcap": 0}, "softcap must be a finite number above 0"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    q, k, v = heads(5)
    with pytest.raises(sash.SashError, match=message):
        sash.attention(**{"q": q, "k": k, "v": v} | change(q, k, v))


def test_an_unknown_path_is_an_error(monkeypatch):
    monkeypatch.setenv("SASH_KERNEL", "sse9")
    with pytest.raises(sash.SashError, match=r"SASH_KERNEL=sse9 is not in this build.*portable"):
        sash.attention(*heads(5))


def test_a_path_that_the_processor_lacks_is_an_error(monkeypatch):
    native = pytest.importorskip("sash.kernels.cpu._native")
    lacking = [path.name for path in native.paths() if not path.runs_here()]
    if not lacking:
        pytest.skip("this processor runs every path")
    monkeypatch.setenv("SASH_KERNEL", lacking[0])
    with pytest.raises(sash.SashError, match=f"{lacking[0]} cannot run on this machine"):
        sash.attention(*heads(5))


def test_autocast_casts_as_it_does_for_sdpa(path):
    q, k, v = (x.requires_grad_() for x in heads(20))
    with torch.autocast(q.device.type, torch.bfloat16):
        out = sash.attention(q, k, v.bfloat16(), window=5)
        with torch.no_grad():
            cached = sash.RollingCache(5).attend(q, k, v.bfloat16())
    for result in (out, cached):
        assert_exact(result, *(x.bfloat16() for x in (q, k, v)), 5)
    out.float().sum().backward()
    assert q.grad.dtype == torch.float32
