"""Each fast layer operation against its reference, at sizes that are not tile multiples."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sash import Window
from sash.kernels.interface import Clamp, Span
from sash.kernels.paging import page_shape, pages_of
from sash.kernels.program import (
    HEAD_BUFFERS,
    Add,
    Attend,
    Copy,
    Embed,
    FeedForward,
    Head,
    Mixture,
    Norm,
    Project,
    Routing,
    Scale,
    Scoring,
    StoreKeys,
    Zero,
)
from sash.kernels.reference import ReferenceKernels
from sash.kernels.step import LayerWork, Selection, Step
from support import DTYPES, current_kernels


class SeededWeights:
    """Builds identical random weights for any kernel path."""

    def __init__(self, kernels, dtype, extras):
        self.kernels, self.dtype, self.extras = kernels, dtype, extras
        self.clamps = False
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator, device="cpu").to(
            torch.get_default_device()
        )

    def matrix(self, outputs, inputs):
        slabs = (self.random(outputs, inputs) / inputs**0.5).split(7)
        bias = self.random(outputs) if self.extras else None
        clamp = None
        if self.clamps and not self.extras:  # each its own, and narrow enough to matter
            clamp = Clamp(*(sign * (1 + self.random(1).abs().item() / 2) for sign in (-1, 1) * 2))
        return self.kernels.matrix((outputs, inputs), self.dtype, slabs, bias, clamp=clamp)

    def norm(self, size):
        bias = self.random(size) if self.extras else None
        return Norm(1 + self.random(size) / 4, bias, 1e-2, centered=self.extras)


def run_records(kernels, records, x, step=None):
    return kernels.compile(records)(step or Step(), ["x"], x=x)[0]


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
    rows = min(rows, 40) if inner > 150 else rows  # each crosses its own limit of a task

    def run(seeded):
        gate = None if extras else seeded.matrix(inner, hidden)
        up, down = seeded.matrix(inner, hidden), seeded.matrix(hidden, inner)
        after = None if extras else seeded.norm(hidden)
        weights = FeedForward(seeded.norm(hidden), up, gate, activation, down, after)
        return run_records(seeded.kernels, [weights], seeded.random(rows, hidden))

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
        keys = StoreKeys(
            before, seeded.matrix(2 * size, 37), seeded.matrix(2 * size, 37), seeded.norm(size)
        )
        attention = Attend(
            before,
            seeded.matrix(6 * size, 37),
            seeded.norm(size),
            Scoring(size**-0.5, 5.0, seeded.random(6)),
            seeded.matrix(37, 6 * size),
            seeded.norm(37),
        )
        step = Step(layers=[LayerWork(every := Selection(None, batch), every)], pages=[pages])
        return run_records(kernels, [keys, attention], x, step)

    assert_agrees(run, dtype, extras)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("vocabulary", "softcap"), [(3, None), (9001, 2.0)])
def test_head_and_embedding(fast_path, dtype, vocabulary, softcap):
    def run(seeded):
        matrix = seeded.matrix(vocabulary, 33)
        program = seeded.kernels.compile([Embed(matrix), Head(seeded.norm(33), matrix, softcap)])
        return torch.cat(program(Step([vocabulary - 1, 0, 1]), ["x", *HEAD_BUFFERS]), dim=1)

    assert_agrees(run, dtype, extras=False)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_are_right_across_their_range(fast_path, activation):
    values = torch.cat([torch.linspace(-12, 12, 250), torch.tensor([-1e30, -200, 0, 200, 1e30])])

    def run(kernels):
        one = kernels.matrix((1, 1), torch.float32, [torch.ones(1, 1)])
        mlp = FeedForward(None, one, None, activation, one, None)
        return run_records(kernels, [mlp], values[:, None].clone())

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
            return FeedForward(None, up, gate, "silu", seeded.matrix(70, size), None)

        routing, experts = Routing(count, sigmoid), [expert() for _ in range(count)]
        router, gains = seeded.matrix(count, 70), 1 + seeded.random(count) / 4
        weights = Mixture(None, router, routing, gains, seeded.norm(70), experts, None)
        return run_records(seeded.kernels, [weights], seeded.random(rows, 70))

    assert_agrees(run, dtype, extras=True)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_rows_take_different_experts_and_leave_some_idle(fast_path, rows):
    def run(seeded):
        def expert():
            up, gate = seeded.matrix(20, 33), seeded.matrix(20, 33)
            return FeedForward(None, up, gate, "silu", seeded.matrix(33, 20), None)

        experts, router = [expert() for _ in range(7)], seeded.matrix(7, 33)
        weights = Mixture(None, router, Routing(2), None, None, experts, seeded.norm(33))
        return run_records(seeded.kernels, [weights], seeded.random(rows, 33))

    assert_agrees(run, torch.float32, extras=True)


@pytest.mark.parametrize("rows", [1, 70])
def test_a_program_may_start_from_vectors_and_end_in_them(fast_path, rows):
    def run(seeded):
        up, down = seeded.matrix(11, 21), seeded.matrix(21, 11)
        records = [
            Copy(("x", "x"), "twice"),
            Project(seeded.matrix(33, 42), "twice", "wide"),
            Zero("parts", "wide"),
            Add("wide", "parts", seeded.norm(11)),
            Scale(0.3, "parts"),
            FeedForward(None, up, None, "silu", down, None, factors=("parts", 22)),
        ]
        return run_records(seeded.kernels, records, seeded.random(rows, 21))

    assert_agrees(run, torch.float32, extras=True)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (lambda _: [Add("y")], "read before it is written"),
        (lambda m: [Project(m, "x", "x")], "do not match the weights"),
        (lambda m: [Embed(m)], "no such row"),
        (lambda m: [FeedForward(None, m, None, "silu", m, None)], "wrong shape"),
        (lambda _: [object()], "no such operation"),
    ],
)
def test_the_cpu_refuses_a_program_that_does_not_fit(native_path, records, message):
    seeded = SeededWeights(current_kernels(), torch.float32, False)
    with pytest.raises(ValueError, match=message):
        run_records(
            seeded.kernels, [Scale(1), *records(seeded.matrix(5, 7))], torch.ones(1, 9), Step([5])
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_clamped_layer_on_a_grid(fast_path, dtype):
    def run(seeded):
        kernels, seeded.clamps, rows, size = seeded.kernels, True, 77, 40
        pages = kernels.pages(torch.zeros(2, *page_shape(2, size, dtype), dtype=dtype), size)
        bounds, frequencies = torch.tensor([[0, rows]] * rows), [0.7**i for i in range(10)] * 2
        batch = kernels.band([Span(0, rows, 0, [0, 1])], bounds, Window(rows), frequencies, 11)
        before, wide = seeded.norm(37), (2 * size, 37)
        query, output = seeded.matrix(*wide), seeded.matrix(*wide[::-1])
        up, gate, down = seeded.matrix(*wide), seeded.matrix(*wide), seeded.matrix(*wide[::-1])
        records = [
            StoreKeys(before, seeded.matrix(*wide), seeded.matrix(*wide), None),
            Attend(before, query, None, Scoring(0.3), output, None),
            FeedForward(seeded.norm(37), up, gate, "gelu_tanh", down, None),
        ]
        step = Step(layers=[LayerWork(every := Selection(None, batch), every)], pages=[pages])
        return run_records(kernels, records, seeded.random(rows, 37), step)

    assert_agrees(run, dtype, extras=False)
