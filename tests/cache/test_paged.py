from contextlib import ExitStack

import pytest
import torch
from hypothesis import given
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
    sizes=st.lists(st.sampled_from([None, 1, 4, 64, 65, 66, 150]), min_size=1, max_size=4),
    moves=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 130)), max_size=40),
)
def test_pages_are_conserved_and_only_live_ones_are_held(sizes, moves):
    topology, cache = make(sizes)
    cone, running = topology.cone(1, 0), {}
    for who, count in moves:
        if who not in running:
            stack = ExitStack()
            running[who] = stack, stack.enter_context(cache.lease(cone, 0)), 0
        stack, lease, length = running.pop(who)
        if count == 0:
            stack.close()
        else:
            length += count
            lease.grow(length)
            assert lease.peak_bytes <= cache.bytes_needed(cone, length, 130)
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
    with cache.lease(topology.cone(1, 0), 0) as lease:
        for length in range(1, 400):
            lease.grow(length)
            lease.shrink(length)
            assert lease.tables[0].first == max(0, length - window + 1) // PAGE_SIZE


def test_a_page_given_back_is_used_again_and_comes_zeroed():
    topology, cache = make([4])
    with cache.lease(topology.cone(1, 0), 0) as lease:
        for length in range(1, 1000):
            lease.grow(length)
            assert set(lease.tables[0].pages) <= {0, 1}
            page = cache.memory[0].tensor[lease.tables[0].pages[-1]]
            assert (page == 0).all() == (length % PAGE_SIZE == 1)
            page.fill_(torch.nan)
            lease.shrink(length)


def test_the_budget_covers_all_open_leases():
    topology, cache = make([4], budget=100_000)
    cone = topology.cone(1, 0)
    with cache.lease(cone, 60_000):
        with pytest.raises(SashError, match=r"needs 50,000 bytes .* hold 60,000 .* 100,000"):
            cache.lease(cone, 50_000).__enter__()
        with cache.lease(cone, 40_000):
            pass
    with cache.lease(cone, 100_000):
        pass
