"""The kernel as the caches use it: page tables, explicit positions and stale memory."""

import pytest
import torch

from sash import Window
from sash.kernels.interface import Span
from sash.kernels.paging import PAGE_SIZE, page_shape
from sash.kernels.program import Scoring
from support import DTYPES, assert_exact, current_kernels, heads


def to_rows(x):
    return x.transpose(1, 2).flatten(0, 1)


def from_rows(rows, sequences):
    return rows.unflatten(0, (sequences, -1)).transpose(1, 2)


SCORING = Scoring(0.25)


def written(storage, table, k, v, first_page=0):
    kernels = current_kernels()
    storage[table] = 0
    pages = kernels.pages(storage, k.shape[-1])
    span = Span(first_page * PAGE_SIZE, k.shape[2], first_page, table)
    kernels.write(pages, kernels.batch([span], Window(1)), to_rows(k), to_rows(v))
    return kernels, pages


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("position", [100, 107, 128, 135])
def test_stale_memory_does_not_reach_the_output(path, dtype, position):
    q, k, v = heads(3 * PAGE_SIZE, dtype=dtype)
    q, clean_k, clean_v = (
        q[:, :, position : position + 3],
        k[:, :, : position + 3],
        v[:, :, : position + 3],
    )
    dead = torch.ones(3 * PAGE_SIZE, 1, dtype=torch.bool)
    dead[position - 7 : position + 3] = False
    k, v = (x.masked_fill(dead, torch.finfo(dtype).max) for x in (k, v))
    storage = torch.full((7, *page_shape(2, 16, dtype)), torch.nan, dtype=dtype)
    kernels, pages = written(storage, [5, 1, 3], k, v)
    batch = kernels.batch([Span(position, 3, 0, [5, 1, 3])], Window(8))
    out = from_rows(kernels.attend(pages, batch, SCORING, to_rows(q)), 1)
    assert_exact(out, q, clean_k, clean_v, 8)


def test_queries_may_be_anywhere_and_give_their_log_sum_exp(path):
    q, k, v = heads(320, 2, 2)
    table = [4, 2, 0, 1, 3]
    kernels, pages = written(torch.empty(5, *page_shape(2, 16, torch.float32)), table, k, v)
    rows = [*range(270, 275), 0, *range(60, 70)]
    spans = [Span(270, 5, 2, table[2:]), Span(0, 1, 0, table), Span(60, 10, 0, table)]
    log_sum_exp = torch.empty(len(rows), 2)
    out = kernels.attend(
        pages, kernels.batch(spans, Window(99)), SCORING, to_rows(q)[rows], log_sum_exp
    )
    scores = (q @ k.mT / 4).masked_fill(~Window(99).mask(320), -torch.inf)
    torch.testing.assert_close(out, to_rows(scores.softmax(-1) @ v)[rows])
    torch.testing.assert_close(log_sum_exp, scores.logsumexp(-1)[0].T[rows])


def test_offsets_and_positions_past_32_bits(path):
    shape, reserve = page_shape(2, 16, torch.bfloat16), current_kernels().arrays.reserve
    far = 2**31 // torch.Size(shape).numel() + 1
    storage = reserve((far + 1, *shape), "bfloat16").array
    q, k, v = heads(100, dtype=torch.bfloat16)
    first_page = 2**33 // PAGE_SIZE
    kernels, pages = written(storage, [0, far], k, v, first_page)
    batch = kernels.batch([Span(2**33 + 98, 2, first_page, [0, far])], Window(50))
    spread = reserve((2**31 + 64,), "bfloat16").array.as_strided((2, 4, 16), (2**31, 16, 1))
    spread.copy_(to_rows(q)[98:])
    assert_exact(
        from_rows(kernels.attend(pages, batch, SCORING, spread), 1), q[:, :, 98:], k, v, 50
    )


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span(64, 1, 1, [0]), "does not cover"),
        (Span(64, 1, 0, [0]), "does not cover"),
        (Span(64, 1, 0, [0, 2]), "outside the storage"),
    ],
)
def test_a_wrong_table_is_an_error_and_not_a_wild_read(native_path, span, message):
    kernels = current_kernels()
    pages = kernels.pages(torch.zeros(2, *page_shape(1, 16, torch.float32)), 16)
    with pytest.raises(ValueError, match=message):
        kernels.attend(pages, kernels.batch([span], Window(2)), SCORING, torch.zeros(1, 1, 16))


@pytest.mark.parametrize(
    "bounds", [[[1, 2], [0, 2]], [[0, 2], [0, 1]], [[-1, 1], [0, 1]], [[0, 1], [0, 65]]]
)
def test_wrong_bounds_are_an_error_and_not_a_wild_read(native_path, bounds):
    kernels, queries = current_kernels(), torch.zeros(2, 1, 16)
    pages = kernels.pages(torch.zeros(1, *page_shape(1, 16, torch.float32)), 16)
    with pytest.raises(ValueError, match=r"decreasing|does not cover"):
        kernels.attend(
            pages,
            kernels.band([Span(0, 2, 0, [0])], torch.tensor(bounds), Window(64)),
            SCORING,
            queries,
        )
