import collections
import itertools
from array import array

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sash.kernels.interface import Draw
from sash.kernels.reference import ReferenceKernels
from support import current_kernels

LOGITS = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15]).log()


def settings(temperature=1, top_k=0, top_p=1, min_p=0, repetition=1, presence=0, frequency=0):
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    penalties = {"repetition": repetition, "presence": presence, "frequency": frequency}
    return filters | {f"{name}_penalty": value for name, value in penalties.items()}


@pytest.mark.parametrize(
    ("filters", "weights"),
    [
        (settings(1, 0, 1, 0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (settings(0, 0, 1, 0), [0, 1, 0, 0, 0]),
        (settings(1e-40, 0, 1, 0), [0, 1, 0, 0, 0]),
        (settings(0.5, 0, 1, 0), [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        (settings(1, 2, 1, 0), [0, 0.4, 0, 0.3, 0]),
        (settings(1e6, 2, 1, 0), [0, 1, 0, 1, 0]),
        (settings(1, 99, 1, 0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (settings(1, 0, 0.75, 0), [0, 0.4, 0, 0.3, 0.15]),
        (settings(1, 3, 0.75, 0), [0, 0.4, 0, 0.3, 0]),
        (settings(1, 0, 0, 0), [0, 1, 0, 0, 0]),
        (settings(1, 0, 1, 0.3), [0, 0.4, 0, 0.3, 0.15]),
        (settings(1, 0, 1, 1), [0, 1, 0, 0, 0]),
    ],
)
@pytest.mark.long
def test_draws_follow_the_filtered_distribution(path, filters, weights):
    logits = LOGITS[None].to(torch.get_default_device())
    count = 4000 if path in ("triton", "reference") else 40_000
    draws = [Draw(0, filters, seed) for seed in range(count)]
    counts = collections.Counter(current_kernels().sample(logits, draws))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    for token, share in enumerate(weight / sum(weights) for weight in weights):
        assert abs(counts[token] - count * share) <= 4 * (count * share * (1 - share)) ** 0.5


def test_a_long_tail_gets_its_share_and_successive_tokens_are_independent(native_path):
    """Half of the mass is on two tokens, and half on 40,000."""
    logits, count = torch.zeros(1, 40_002), 1500 if "model" in native_path else 12_000
    logits[0, :2] = torch.tensor(20_000).log()
    draws = [Draw(0, settings(), n * 0x9E3779B9 % 2**32) for n in range(count)]
    kinds = [min(t, 2 + t % 2) for t in current_kernels().sample(logits, draws)]
    pairs = collections.Counter(itertools.pairwise(kinds))
    assert sum((n - count / 16) ** 2 / (count / 16) for n in pairs.values()) < 45  # chi-square
    assert len(pairs) == 16


def test_a_token_that_is_left_out_changes_no_draw_of_another(path):
    logits = LOGITS[None].to(torch.get_default_device())
    whole, without = (
        current_kernels().sample(
            logits, [Draw(0, settings(), seed, allowed=m) for seed in range(60)]
        )
        for m in (b"\x1f", b"\x1e")
    )
    assert [a == b for a, b in zip(whole, without, strict=True)] == [t != 0 for t in whole]


def test_the_least_temperature_is_greedy_where_division_takes_the_reciprocal(monkeypatch):
    """As on a GPU, where 1 / 1e-320 is infinite, and its product with 0 is NaN."""
    monkeypatch.setattr(
        torch.Tensor, "__truediv__", lambda x, y: x * (1 / torch.tensor(y, dtype=x.dtype))
    )
    assert ReferenceKernels().sample(LOGITS[None], [Draw(0, settings(1e-320), 9)]) == [1]


def test_a_row_with_every_token_masked_gives_some_token(path):
    draws = [Draw(0, settings(top_p=0.5), 5, allowed=b"\0"), Draw(0, settings(0), 5)]
    stuck, other = current_kernels().sample(LOGITS[None].to(torch.get_default_device()), draws)
    assert (stuck in range(5), other) == (True, 1)


@st.composite
def draws_for(pick, size):
    def tokens():
        return array("i", pick(st.sets(st.integers(0, size - 1), max_size=min(40, size - 1))))

    chosen = ([0, 0.5, 1.3], [0, 1, 40], [1, 0.5, 0.95], [0, 0.05], [1, 2], [0, 0.5], [0, -0.25])
    repeated, biased, suppressed = tokens(), tokens(), tokens()
    mask = pick(st.sampled_from([0, 1 << size, pick(st.integers(0, (1 << size) - 1))]))
    mask = mask and mask | 1 << min(set(range(size)) - set(suppressed))
    return Draw(
        pick(st.integers(0, 2)),
        settings(*(pick(st.sampled_from(values)) for values in chosen)),
        pick(st.integers(0, 2**32 - 1)),
        tokens(),
        repeated,
        array("i", (1 + token % 5 for token in repeated)),
        biased,
        array("f", (token % 7 - 3 for token in biased)),
        suppressed,
        mask.to_bytes(size // 8 + 1, "little") if mask else b"",
    )


@given(st.data(), st.sampled_from([1, 255, 257, 3001]))
def test_a_batch_agrees_with_sorting_and_keeps_its_logits(fast_path, data, size):
    noise = torch.randn(3, size, generator=torch.Generator().manual_seed(size), device="cpu")
    logits, draws = (noise * 24).round() / 8, data.draw(st.lists(draws_for(size), max_size=5))
    with torch.device("cpu"):
        expected = ReferenceKernels().sample(logits, draws)
    given = logits.to(torch.get_default_device(), copy=True)
    assert current_kernels().sample(given, draws) == expected
    assert torch.equal(given.cpu(), logits)
