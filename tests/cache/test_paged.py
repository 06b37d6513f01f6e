"""The cache's bookkeeping, with no model."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sash import Window
from sash.cache.lease import Lease
from sash.cache.paged import PagedCache
from sash.cache.plan import Plan, plan_reuse
from sash.kernels.paths import choose_kernels
from sash.paging import PAGE_SIZE
from sash.topology import KeyShape, Topology
from support import assert_pages_conserved

WINDOWS = st.sampled_from([None, 1, 4, 64, 65, 66, 150])


def make(sizes, budget=1 << 28):
    shapes = tuple(KeyShape(Window.of(size), 1, 1) for size in sizes)
    topology = Topology(shapes, tuple(range(len(sizes))))
    return PagedCache(choose_kernels(), topology, torch.float16, budget)


def cold(cache, prompt_length=1):
    return Lease(cache, Plan(cache.topology.cone(prompt_length, 0)), prompt_length, 10**6)


def run(cache, tokens, new=0):
    """A request whose last `new` tokens are decoded. Gives the first row that it computes."""
    prompt = len(tokens) - new
    lease = Lease(
        cache, plan_reuse(cache.topology, cache.trails, tokens[:prompt], []), prompt, len(tokens)
    )
    lease.open()
    while lease.position < len(tokens):
        stop = min(prompt, lease.position + 500) if lease.position < prompt else lease.position + 1
        lease.grow(stop)
        lease.advance(stop, tokens)
    lease.close()
    assert_pages_conserved(cache)
    return lease.start


@given(
    sizes=st.lists(WINDOWS, min_size=1, max_size=2),
    moves=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 130)), max_size=40),
)
def test_pages_are_conserved_and_only_live_ones_are_held(sizes, moves):
    cache, running = make([*sizes, sizes[0]]), {}
    for who, count in moves:
        lease = running.setdefault(who, cold(cache, 10**6))
        if count == 0:
            running.pop(who).close()
        else:
            promised, length = lease.pages_needed(130), lease.position + count
            lease.grow(length)
            assert all(len(t.pages) <= n for t, n in zip(lease.tables, promised, strict=True))
            lease.advance(length, [])
            for kind, table in zip(cache.kinds, lease.tables, strict=True):
                live = range(max(0, length - kind.window.size + 1), length)
                numbers = set(range(table.first, table.first + len(table.pages)))
                filling = {length // PAGE_SIZE} if length % PAGE_SIZE else set()
                assert numbers == {position // PAGE_SIZE for position in live} | filling
        assert_pages_conserved(cache, running.values())


@pytest.mark.parametrize("window", [1, 4, 64, 65, 66])
def test_a_page_goes_back_at_the_very_token_that_kills_its_last_key(window):
    lease = cold(make([window]))
    for length in range(1, 400):
        lease.grow(length)
        lease.advance(length, [])
        assert lease.tables[0].first == max(0, length - window + 1) // PAGE_SIZE


def test_a_page_given_back_is_used_again_and_comes_zeroed():
    cache = make([4])
    lease = cold(cache)
    for length in range(1, 1000):
        lease.grow(length)
        assert {page.slot for page in lease.tables[0].pages} <= {0, 1}
        page = cache.storage[0][lease.tables[0].pages[-1].slot]
        assert (page == 0).all() == (length % PAGE_SIZE == 1)
        page.fill_(torch.nan)
        lease.advance(length, [])


def test_either_kind_can_fill_the_budget_and_moved_pages_keep_their_contents():
    cache, rng, held, moved = make([4, 4, None, 4], budget=150_000), random.Random(0), {}, 0
    for mark in range(2000):
        kind = int(rng.random() < (0.9 if mark // 100 % 2 else 0.1))
        while cache.used_bytes + cache.pool.page_bytes[kind] > 150_000:
            page = rng.choice(list(held))
            assert (cache.storage[page.kind][page.slot] == held.pop(page)).all()
            cache.pool.give_back(page)
        slots = [page.slot for page in held]
        page = cache.new_page(kind)
        moved += slots != [page.slot for page in held]
        cache.storage[kind][page.slot] = held[page] = mark
    assert moved > 20


@settings(max_examples=80)
@given(
    window=st.sampled_from([4, 65, 150, 600]),
    layout=st.sampled_from(["LLLLLL", "LGLGLG", "GL", "LLLLLGLLLLLGLL"]),
    turns=st.lists(st.tuples(st.integers(1, 4000), st.integers(0, 600)), min_size=1, max_size=4),
    share=st.floats(0, 1),
)
def test_appends_and_edits_recompute_little(window, layout, turns, share):
    cache, tokens = make([window if kind == "L" else None for kind in layout]), []
    replay = layout.count("L") * (window - 1)
    for added, new in turns:
        old, tokens = len(tokens), [*range(len(tokens) + added + new)]
        assert old - run(cache, tokens, new) <= 2 * PAGE_SIZE
    for first in (True, False):
        distance = max(1, round(len(tokens) ** share))
        tokens[-distance] -= 1
        redone = len(tokens) - distance - run(cache, tokens)
        assert redone <= (min(3 * distance, replay) if first else replay) + 2 * PAGE_SIZE
        share = 1 - share


@pytest.mark.parametrize("turn", [100, 30_000])
def test_retained_windows_grow_with_the_logarithm_of_the_length(turn):
    cache = make([128] * 200 + [None])
    for length in range(turn, 30_001, turn):
        run(cache, range(length), new=50)
    (trail,) = cache.trails.all
    assert len(trail.pages[1]) == 30_000 // PAGE_SIZE
    assert len(trail.pages[0]) <= 2 * 2 * math.log(30_000 / PAGE_SIZE, 4) + 3


def test_the_point_where_two_prompts_part_is_retained():
    cache = make([100] * 30 + [None, 100])
    document = [*range(2000)]
    starts = [run(cache, document + [question] * 9000) for question in (1, 2, 3, 4)]
    assert starts[:2] == [0, 0]
    assert starts[2:] == [2000 // PAGE_SIZE * PAGE_SIZE] * 2


def test_trails_that_share_their_pages_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("sash.cache.trail.MOST_TEXT_PAGES", 100)
    cache = make([4, None])
    for question in range(20):
        run(cache, [*range(19 * PAGE_SIZE), *[question] * 70])
    assert len(cache.trails.all) == 5


def test_spare_windows_go_before_what_a_next_turn_needs():
    sizes, first, second = [100] * 10 + [None], [*range(5000)], [*range(1, 5001)]
    roomy = make(sizes)
    run(roomy, first)
    (trail,) = roomy.trails.all
    spare = len(trail.pages[0]) - 3
    assert spare >= 2
    lease = Lease(roomy, Plan(roomy.topology.cone(5000, 4999)), 5000, 5000)
    budget = roomy.used_bytes + roomy.bytes_needed([lease], 500) - spare * roomy.pool.page_bytes[0]
    cache = make(sizes, budget)
    run(cache, first)
    run(cache, second)
    assert len(cache.trails.all[0].pages[0]) < len(trail.pages[0])
    assert run(cache, [*first, 7]) == 5000 // PAGE_SIZE * PAGE_SIZE
