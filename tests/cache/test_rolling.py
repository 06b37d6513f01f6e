import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sash
from support import DTYPES, assert_exact, dense_attention, heads

PAST_THREE_RINGS = 620


def feed(cache, tensors, sizes, **options):
    outputs = []
    for size in sizes:
        rows = slice(cache.position, cache.position + size)
        outputs.append(cache.attend(*(x[:, :, rows] for x in tensors), **options))
    return torch.cat(outputs, dim=2)


@pytest.mark.parametrize(
    "chunk",
    [
        *(pytest.param(n, marks=pytest.mark.long) for n in (1, 7, 8, 9)),
        16,
        17,
        200,
        PAST_THREE_RINGS,
    ],
)
def test_any_chunk_size_gives_one_pass(path, chunk):
    q, k, v = heads(PAST_THREE_RINGS, batch=2)
    cache = sash.RollingCache(window=8)
    assert_exact(feed(cache, (q, k, v), [chunk] * -(-PAST_THREE_RINGS // chunk)), q, k, v, 8)
    assert cache.position == PAST_THREE_RINGS


@pytest.mark.parametrize("lead", [0, 576])
@pytest.mark.parametrize(
    "sizes", [*([n, 1, 1, 1, 1] for n in (6, 7, 8, 9)), [5, *[1] * 6, 4, 1, 1, 1]], ids=str
)
def test_prefill_decode_and_append_around_the_edge(path, lead, sizes):
    q, k, v = heads(lead + sum(sizes))
    assert_exact(feed(sash.RollingCache(8), (q, k, v), [lead, *sizes]), q, k, v, 8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [1, 64, 65, 66, 130, None])
def test_the_ring_gives_the_bits_of_one_call(native_path, dtype, window):
    tensors = heads(1000, dtype=dtype)
    out = feed(sash.RollingCache(window), tensors, [63, 1, 1, 500, 1, 130, 304])
    assert torch.equal(out, sash.attention(*tensors, window))


@pytest.mark.parametrize("option", ["window", "softcap", "sinks", "scale"])
def test_no_option_is_dropped_in_prefill_append_or_decode(path, option):
    options = {"window": 8, "softcap": 1.0, "sinks": torch.ones(4), "scale": 0.5}
    q, k, v = heads(606)
    cache = sash.RollingCache(8)
    out = feed(cache, (q, k, v), [600, 5, 1], **{k: v for k, v in options.items() if k != "window"})
    assert_exact(out, q, k, v, **options)
    without = dense_attention(q, k, v, **options | {option: None})
    for rows in (slice(600), slice(600, 605), slice(605, 606)):
        assert (out - without)[:, :, rows].abs().max() > 0.01


def test_fewer_queries_than_keys_are_the_last_rows(path):
    q, k, v = heads(500)
    assert_exact(sash.RollingCache(8).attend(q[:, :, -150:], k, v), q[:, :, -150:], k, v, 8)


def test_keys_are_stored_even_with_no_queries(path):
    q, k, v = heads(10)
    cache = sash.RollingCache(8)
    assert cache.attend(q[:, :, :0], k[:, :, :9], v[:, :, :9]).shape == (1, 4, 0, 16)
    assert_exact(feed(cache, (q, k, v), [1]), q[:, :, 9:], k, v, 8)


@pytest.mark.long
def test_memory_is_flat(path):
    tensors = heads(4096 + 2000)
    cache = sash.RollingCache(8)
    feed(cache, tensors, [4096])
    assert cache.nbytes == 3 * 64 * 2 * 2 * 16 * 4
    feed(cache, tensors, [1] * 200 + [1800])
    held = [x.untyped_storage().nbytes() for x in vars(cache._ring).values() if torch.is_tensor(x)]
    assert sum(held) == cache.nbytes == 3 * 64 * 2 * 2 * 16 * 4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_that_rolled_away_or_was_taken_back_leaves_no_trace(path, dtype):
    q, k, v = heads(700, dtype=dtype)
    cache = sash.RollingCache(8)
    nans = [x * torch.nan for x in (q, k, v)]
    feed(cache, nans, [192])
    feed(cache, (q, k, v), [100])
    feed(cache, nans, [40])
    cache.rewind(40)
    assert_exact(
        feed(cache, (q, k, v), [1] * 100), q[:, :, 292:392], k[:, :, :392], v[:, :, :392], 8
    )


@settings(max_examples=25)
@given(
    window=st.sampled_from([1, 8, 65, 100, None]),
    moves=st.lists(st.integers(1, 300) | st.integers(-4, 4) | st.integers(-200, -1), max_size=12),
)
@pytest.mark.long
def test_a_rewind_is_exact_or_refused(path, window, moves):
    cache, history, furthest = sash.RollingCache(window), heads(0), 0
    for move in [600, *itertools.chain.from_iterable((move, 1) for move in moves)]:
        if move > 0:
            q, k, v = new = heads(move)
            history = [torch.cat(pair, dim=2) for pair in zip(history, new, strict=True)]
            recent = [x[:, :, -(move + (window or 10**6)) :] for x in history[1:]]
            assert_exact(cache.attend(q, k, v), q, *recent, window)
            furthest = max(furthest, cache.position)
            continue
        target = cache.position + move
        try:
            cache.rewind(-move)
            history = [x[:, :, :target] for x in history]
        except sash.SashError:
            assert target < 0 or (window and target < furthest - 64)
        assert cache.position == history[0].shape[2]


def test_the_limit_of_a_rewind_is_named():
    cache = sash.RollingCache(100)
    cache.attend(*heads(300))
    with pytest.raises(sash.SashError, match=r"cannot take back 138 tokens .* at most 137"):
        cache.rewind(138)
    cache.rewind(137)
    assert cache.position == 163


def test_select_reorders_and_repeats_rows(path):
    tensors = heads(610, batch=3)
    cache = sash.RollingCache(8)
    feed(cache, tensors, [600])
    cache.select(torch.tensor([2, 0, 2, 1]))
    q, k, v = (x[[2, 0, 2, 1]] for x in tensors)
    k[2, :, 600:] += 1
    assert_exact(feed(cache, (q, k, v), [1] * 10), q[:, :, 600:], k, v, 8)


def test_bad_input_loses_nothing():
    q, k, v = heads(12)
    cache = sash.RollingCache(8)
    with torch.inference_mode():
        feed(cache, (q, k, v), [10])
    for other in (heads(1, batch=2), heads(1, 4, 4), heads(1, size=32), heads(1, dtype=torch.half)):
        with pytest.raises(sash.SashError, match="this cache holds"):
            cache.attend(*other)
    for rows in ([1], [], [-1]):
        with pytest.raises(sash.SashError, match="row"):
            cache.select(rows)
    with pytest.raises(sash.SashError, match="take back"):
        cache.rewind(-1)
    assert_exact(feed(cache, (q, k, v), [2]), q[:, :, 10:], k, v, 8)


def test_gradients_are_refused_and_not_dropped():
    q, k, v = heads(5)
    with pytest.raises(sash.SashError, match="v needs gradients"):
        sash.RollingCache(3).attend(q, k, v.requires_grad_())
