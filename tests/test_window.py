import pytest
from hypothesis import given
from hypothesis import strategies as st

import sash


def test_the_mask_counts_the_query_itself():
    assert sash.Window(3).mask(5).int().tolist() == [
        [1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [1, 1, 1, 0, 0],
        [0, 1, 1, 1, 0],
        [0, 0, 1, 1, 1],
    ]


@given(st.none() | st.integers(1, 20), st.integers(0, 40))
def test_every_view_of_the_rule_agrees_with_the_mask(size, length):
    window = sash.Window.of(size)
    mask = window.mask(length + 25)
    assert list(window.visible(length)) == mask[length].nonzero().flatten().tolist()
    assert list(window.live(length)) == mask[length:, :length].any(0).nonzero().flatten().tolist()
    assert window.pairs(length) == mask[:length].sum()


@pytest.mark.parametrize("size", [0, -1, 2.5, "8", True, None])
def test_a_window_is_a_whole_number_from_one(size):
    with pytest.raises(sash.SashError, match="window must be a whole number of at least 1"):
        sash.Window(size)
