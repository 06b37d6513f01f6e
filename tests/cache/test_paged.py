from contextlib import ExitStack
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sash import SashError, Window
from sash.cache.paged import PagedCache
from sash.kernels.interface import PAGE_SIZE
from sash.kernels.paths import choose_kernels
from sash.topology import KeyShape, Topology


def make(sizes, budget=1 << 24):
    shapes = tuple(KeyShape(Window.of(size), 1, 16) for size in sizes)
    topology = Topology(shapes, tuple(range(len(sizes))))
    return topology, PagedCache(choose_kernels(), topology, torch.float32, budget)


@given(
    sizes=st.lists(st.sampled_from([None, 1, 4, 64, 65, 66, 150]), min_size=1, max_size=2),
    moves=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 130)), max_size=40),
)
def test_pages_are_conserved_and_only_live_ones_are_held(sizes, moves):
    topology, cache = make([*sizes, sizes[0]])
    cone, running = topology.cone(1, 0), {}
    for who, count in moves:
        if who not in running:
            stack = ExitStack()
            running[who] = stack, stack.enter_context(cache.lease(cone, [0] * len(cache.kinds))), 0
        stack, lease, length = running.pop(who)
        if count == 0:
            stack.close()
        else:
            length += count
            lease.grow(length)
            assert lease.peak_bytes <= cache.pool.bytes_of(cache.pages_needed(cone, length, 130))
            lease.shrink(length)
            running[who] = stack, lease, length
            for kind, table in zip(cache.kinds, lease.tables, strict=True):
                live = range(max(0, length - kind.window.size + 1), length)
                numbers = set(range(table.first, table.first + len(table.pages)))
                filling = {length // PAGE_SIZE} if length % PAGE_SIZE else set()
                assert numbers == {position // PAGE_SIZE for position in live} | filling
        tables = [pair for _, lease, _ in running.values() for pair in enumerate(lease.tables)]
        held = [(kind, page) for kind, table in tables for page in table.pages]
        assert len(held) == len(set(held))
        assert cache.pool.used_bytes == sum(cache.pool.page_bytes[kind] for kind, _ in held)
    for stack, _, _ in running.values():
        stack.close()
    assert cache.pool.used_bytes == 0


@pytest.mark.parametrize("window", [1, 4, 64, 65, 66])
def test_a_page_goes_back_at_the_very_token_that_kills_its_last_key(window):
    topology, cache = make([window])
    with cache.lease(topology.cone(1, 0), [0]) as lease:
        for length in range(1, 400):
            lease.grow(length)
            lease.shrink(length)
            assert lease.tables[0].first == max(0, length - window + 1) // PAGE_SIZE


def test_a_page_given_back_is_used_again_and_comes_zeroed():
    topology, cache = make([4])
    with cache.lease(topology.cone(1, 0), [0]) as lease:
        for length in range(1, 1000):
            lease.grow(length)
            assert set(lease.tables[0].pages) <= {0, 1}
            page = cache.storage[0][lease.tables[0].pages[-1]]
            assert (page == 0).all() == (length % PAGE_SIZE == 1)
            page.fill_(torch.nan)
            lease.shrink(length)


def test_the_budget_covers_all_open_leases():
    topology, cache = make([4], budget=100_000)
    cone = topology.cone(1, 0)
    with cache.lease(cone, [7]):
        with pytest.raises(SashError, match=r"needs 49,152 bytes .* hold 57,344 .* 100,000"):
            cache.lease(cone, [6]).__enter__()
        with cache.lease(cone, [5]):
            pass
    with cache.lease(cone, [12]):
        pass


@settings(max_examples=200)
@given(moves=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 500)), min_size=20, max_size=40))
def test_admitted_sequences_always_get_their_pages_and_never_share_a_byte(moves):
    topology, cache = make([70, 70, None, 70], budget=300_000)
    cone, running = topology.cone(1, 0), {}
    for who, goal in moves:
        stack, lease, length, goal = running.pop(who, (ExitStack(), None, 0, goal))
        if length >= goal:
            stack.close()
            continue
        try:
            lease = lease or stack.enter_context(
                cache.lease(cone, cache.pages_needed(cone, goal, 120))
            )
        except SashError:
            assert running
            continue
        length = min(goal, length + 120)
        lease.grow(length)
        running[who] = stack, lease, length, goal
        pages = [
            storage[page]
            for _, holder, *_ in running.values()
            for storage, table in zip(cache.storage, holder.tables, strict=True)
            for page in table.pages
        ]
        bounds = sorted((page.data_ptr(), page.data_ptr() + page.nbytes) for page in pages)
        assert all(end <= start for (_, end), (start, _) in pairwise(bounds))
        lease.shrink(length)
