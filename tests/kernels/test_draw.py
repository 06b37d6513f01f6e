import collections

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sash.kernels.interface import Filters
from sash.kernels.reference import ReferenceKernels
from support import current_kernels

LOGITS = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15]).log()


@pytest.mark.parametrize(
    ("filters", "weights"),
    [
        (Filters(1, 0, 1, 0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (Filters(0, 0, 1, 0), [0, 1, 0, 0, 0]),
        (Filters(1e-40, 0, 1, 0), [0, 1, 0, 0, 0]),
        (Filters(0.5, 0, 1, 0), [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        (Filters(1, 2, 1, 0), [0, 0.4, 0, 0.3, 0]),
        (Filters(1e6, 2, 1, 0), [0, 1, 0, 1, 0]),
        (Filters(1, 99, 1, 0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (Filters(1, 0, 0.75, 0), [0, 0.4, 0, 0.3, 0.15]),
        (Filters(1, 3, 0.75, 0), [0, 0.4, 0, 0.3, 0]),
        (Filters(1, 0, 0, 0), [0, 1, 0, 0, 0]),
        (Filters(1, 0, 1, 0.3), [0, 0.4, 0, 0.3, 0.15]),
        (Filters(1, 0, 1, 1), [0, 1, 0, 0, 0]),
    ],
)
def test_the_quantiles_trace_the_filtered_distribution(path, filters, weights):
    draw, logits = current_kernels().draw, LOGITS.to(torch.get_default_device())
    counts = collections.Counter(draw(logits, filters, i / 500) for i in range(500))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    shares = [counts[token] / 500 for token in range(5)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.0041)


@given(
    size=st.sampled_from([1, 255, 257, 3001]),
    filters=st.builds(
        Filters,
        st.sampled_from([0, 0.5, 1.3]),
        st.sampled_from([0, 1, 40]),
        st.sampled_from([1, 0.5, 0.95]),
        st.sampled_from([0, 0.05]),
    ),
    uniform=st.integers(1, 996).map(lambda n: n / 997),
)
def test_agrees_with_sorting(native_path, size, filters, uniform):
    logits = (torch.randn(size, generator=torch.Generator().manual_seed(size)) * 24).round() / 8
    expected = ReferenceKernels().draw(logits, filters, uniform)
    assert current_kernels().draw(logits, filters, uniform) == expected
