"""Each fast layer operation against its reference, at sizes that are not tile multiples."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sash import Window
from sash.kernels.interface import (
    AttentionWeights,
    FeedForwardWeights,
    HeadWeights,
    KeyWeights,
    MixtureWeights,
    Norm,
    Routing,
    Scoring,
    Span,
)
from sash.kernels.reference import ReferenceKernels
from sash.paging import page_shape, pages_of
from support import DTYPES, current_kernels


class SeededWeights:
    """Builds identical random weights for any kernel path."""

    def __init__(self, kernels, dtype, extras):
        self.kernels, self.dtype, self.extras = kernels, dtype, extras
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator, device="cpu").to(
            torch.get_default_device()
        )

    def matrix(self, outputs, inputs):
        slabs = (self.random(outputs, inputs) / inputs**0.5).split(7)
        bias = self.random(outputs) if self.extras else None
        return self.kernels.matrix((outputs, inputs), self.dtype, slabs, bias)

    def norm(self, size):
        bias = self.random(size) if self.extras else None
        return Norm(1 + self.random(size) / 4, bias, 1e-2, centered=self.extras)


def assert_agrees(run, dtype, extras):
    expected = run(SeededWeights(ReferenceKernels(), dtype, extras))
    actual = run(SeededWeights(current_kernels(), dtype, extras))
    # In 16 bits a path may round what goes into each product; in float32 only sums reorder.
    unit = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    assert (actual - expected).abs().max() <= unit * expected.abs().max()
    if current_kernels().name == "triton":
        return  # its products are torch's, whose bits may change with the threads
    torch.set_num_threads(7)
    assert torch.equal(run(SeededWeights(current_kernels(), dtype, extras)), actual)
    torch.set_num_threads(1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=15)
@given(
    rows=st.integers(1, 40) | st.just(601),
    hidden=st.integers(8, 70),
    inner=st.integers(8, 150) | st.just(2100),
    activation=st.sampled_from(["silu", "gelu_tanh"]),
    extras=st.booleans(),
)
def test_feed_forward(fast_path, dtype, rows, hidden, inner, activation, extras):
    def run(seeded):
        gate = None if extras else seeded.matrix(inner, hidden)
        up, down = seeded.matrix(inner, hidden), seeded.matrix(hidden, inner)
        after = None if extras else seeded.norm(hidden)
        weights = FeedForwardWeights(seeded.norm(hidden), up, gate, activation, down, after)
        x = seeded.random(rows, hidden)
        seeded.kernels.feed_forward(weights)(x, x)
        return x

    assert_agrees(run, dtype, extras)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=15)
@given(
    rows=st.integers(1, 150),
    size=st.sampled_from([16, 22, 48]),
    start=st.sampled_from([0, 61, 10**7]),
    extras=st.booleans(),
)
def test_keys_and_attention(fast_path, dtype, rows, size, start, extras):
    def run(seeded):
        kernels, numbers = seeded.kernels, pages_of(max(0, start - 8), start + rows)
        pages = kernels.pages(
            torch.zeros(len(numbers), *page_shape(2, size, dtype), dtype=dtype), size
        )
        frequencies = [] if extras else [0.7**i for i in range(size // 2)]
        span = Span(start, rows, numbers.start, range(len(numbers)))
        batch = kernels.batch([span], Window(9), frequencies)
        before, x = seeded.norm(37), seeded.random(rows, 37)
        keys = KeyWeights(
            before, seeded.matrix(2 * size, 37), seeded.matrix(2 * size, 37), seeded.norm(size)
        )
        attention = AttentionWeights(
            before,
            seeded.matrix(6 * size, 37),
            seeded.norm(size),
            Scoring(size**-0.5, 5.0, seeded.random(6)),
            seeded.matrix(37, 6 * size),
            seeded.norm(37),
        )
        kernels.key_writer(keys)(x, pages, batch)
        kernels.attention(attention)(x, pages, batch)
        return x

    assert_agrees(run, dtype, extras)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("vocabulary", "softcap"), [(3, None), (9001, 2.0)])
def test_head_and_embedding(fast_path, dtype, vocabulary, softcap):
    def run(seeded):
        matrix = seeded.matrix(vocabulary, 33)
        x = seeded.kernels.embed(matrix, torch.tensor([vocabulary - 1, 0, 1]))
        logits, sums = seeded.kernels.head(HeadWeights(seeded.norm(33), matrix, softcap))(x)
        return torch.cat([x, logits, sums[:, None]], dim=1)

    assert_agrees(run, dtype, extras=False)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_are_right_across_their_range(fast_path, activation):
    values = torch.cat([torch.linspace(-12, 12, 250), torch.tensor([-1e30, -200, 0, 200, 1e30])])

    def run(kernels):
        one = kernels.matrix((1, 1), torch.float32, [torch.ones(1, 1)])
        x = values[:, None].clone()
        kernels.feed_forward(FeedForwardWeights(None, one, None, activation, one, None))(x, x)
        return x

    torch.testing.assert_close(
        run(current_kernels()), run(ReferenceKernels()), atol=1e-6, rtol=1e-6
    )


@settings(max_examples=12)
@given(
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(1, 30) | st.just(700),
    count=st.integers(1, 5),
    size=st.integers(8, 150),
    sigmoid=st.booleans(),
)
def test_experts(fast_path, dtype, rows, count, size, sigmoid):
    """Every row takes every expert, or rounding could change its choice."""

    def run(seeded):
        def expert():
            up, gate = seeded.matrix(size, 70), seeded.matrix(size, 70)
            return FeedForwardWeights(None, up, gate, "silu", seeded.matrix(70, size), None)

        routing, experts = Routing(count, sigmoid), [expert() for _ in range(count)]
        router, gains = seeded.matrix(count, 70), 1 + seeded.random(count) / 4
        weights = MixtureWeights(None, router, routing, gains, seeded.norm(70), experts, None)
        x = seeded.random(rows, 70)
        seeded.kernels.mixture(weights)(x, x)
        return x

    assert_agrees(run, dtype, extras=True)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_rows_take_different_experts_and_leave_some_idle(fast_path, rows):
    def run(seeded):
        def expert():
            up, gate = seeded.matrix(20, 33), seeded.matrix(20, 33)
            return FeedForwardWeights(None, up, gate, "silu", seeded.matrix(33, 20), None)

        experts, router = [expert() for _ in range(7)], seeded.matrix(7, 33)
        weights = MixtureWeights(None, router, Routing(2), None, None, experts, seeded.norm(33))
        x = seeded.random(rows, 33)
        seeded.kernels.mixture(weights)(x, x)
        return x

    assert_agrees(run, torch.float32, extras=True)
