"""The cache's bookkeeping, with no model."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sash import Window
from sash.cache.paged import PagedCache
from sash.cache.prefix import page_keys
from sash.kernels.devices import engine_kernels
from sash.kernels.paging import PAGE_SIZE
from sash.topology import KeyShape, Topology
from support import assert_pages_conserved

WINDOWS = st.sampled_from([None, 1, 4, 64, 65, 66, 150])


def make(sizes, budget=1 << 28, chunk_size=500):
    shapes = tuple(KeyShape(Window.of(size), 1, 1) for size in sizes)
    topology = Topology(shapes, tuple(range(len(sizes))))
    return PagedCache(engine_kernels(), topology, "float16", budget, chunk_size)


def cold(cache, prompt_length=1):
    sequence = cache.cold(prompt_length, all_rows=True)
    assert cache.reserve(sequence, 10_000)
    return sequence


def run(cache, tokens, new=0):
    """A request whose last `new` tokens are decoded. Gives the first row that it computes."""
    prompt = len(tokens) - new
    sequence = cache.match(page_keys(tokens[:prompt]), prompt, len(tokens), "", [])
    assert cache.reserve(sequence, len(tokens))
    while (position := sequence.position) < len(tokens):
        stop = min(prompt, position + 500) if position < prompt else position + 1
        cache.allocate(sequence, stop)
        cache.commit(sequence, stop, lambda first, end: page_keys(tokens)[first:end])
    cache.free(sequence)
    assert_pages_conserved(cache)
    return sequence.start


def cached_pages(prefix, group):
    return sum(node.pages[group] is not None for node in prefix.path)


@given(
    sizes=st.lists(WINDOWS, min_size=1, max_size=2),
    moves=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 130)), max_size=40),
)
def test_pages_are_conserved_and_only_live_ones_are_held(sizes, moves):
    cache, running = make([*sizes, sizes[0]]), {}
    for who, count in moves:
        sequence = running[who] = running.get(who) or cold(cache, 10_000)
        if count == 0:
            cache.free(running.pop(who))
        else:
            promised, length = sequence.pages_needed(10_000, 130), sequence.position + count
            cache.allocate(sequence, length)
            assert all(len(t.pages) <= n for t, n in zip(sequence.tables, promised, strict=True))
            cache.commit(sequence, length, None)
            for window, table in zip(cache.groups.windows, sequence.tables, strict=True):
                live = range(max(0, length - window.size + 1), length)
                numbers = set(range(table.first, table.first + len(table.pages)))
                filling = {length // PAGE_SIZE} if length % PAGE_SIZE else set()
                assert numbers == {position // PAGE_SIZE for position in live} | filling
        assert_pages_conserved(cache)


@pytest.mark.parametrize("window", [1, 4, 64, 65, 66])
def test_a_page_goes_back_at_the_very_token_that_kills_its_last_key(window):
    sequence = cold(cache := make([window]))
    for length in range(1, 400):
        cache.allocate(sequence, length)
        cache.commit(sequence, length, None)
        assert sequence.tables[0].first == max(0, length - window + 1) // PAGE_SIZE


def test_a_page_given_back_is_used_again_and_comes_zeroed():
    cache = make([4])
    sequence = cold(cache)
    for length in range(1, 1000):
        cache.allocate(sequence, length)
        assert {page.slot for page in sequence.tables[0].pages} <= {0, 1}
        page = cache.storage[0][sequence.tables[0].pages[-1].slot]
        assert (page == 0).all() == (length % PAGE_SIZE == 1)
        page[:] = torch.nan
        cache.commit(sequence, length, None)


def test_either_group_can_fill_the_budget_and_moved_pages_keep_their_contents():
    cache, rng, held, moved = make([4, 4, None, 4], budget=150_000), random.Random(0), {}, 0
    for mark in range(2000):
        group = int(rng.random() < (0.9 if mark // 100 % 2 else 0.1))
        while cache.used_bytes + cache.pool.page_bytes[group] > 150_000:
            page = rng.choice(list(held))
            assert (cache.storage[page.group][page.slot] == held.pop(page)).all()
            cache.pool.release(page)
        slots = [page.slot for page in held]
        page = cache.new_page(group)
        moved += slots != [page.slot for page in held]
        cache.storage[group][page.slot] = held[page] = mark
    assert moved > 20


@settings(max_examples=80)
@given(
    window=st.sampled_from([4, 65, 150, 600]),
    layout=st.sampled_from(["LLLLLL", "LGLGLG", "GL", "LLLLLGLLLLLGLL"]),
    turns=st.lists(st.tuples(st.integers(1, 4000), st.integers(0, 600)), min_size=1, max_size=4),
    share=st.floats(0, 1),
)
def test_appends_and_edits_recompute_little(window, layout, turns, share):
    cache, tokens = make([window if group == "L" else None for group in layout]), []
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
    (prefix,) = cache.prefixes.all()
    assert cached_pages(prefix, 1) == 30_000 // PAGE_SIZE
    assert cached_pages(prefix, 0) <= 2 * 2 * math.log(30_000 / PAGE_SIZE, 4) + 3


def test_the_point_where_two_prompts_part_is_retained():
    cache = make([100] * 30 + [None, 100])
    document = [*range(2000)]
    starts = [run(cache, document + [question] * 9000) for question in (1, 2, 3, 4)]
    assert starts[:2] == [0, 0]
    assert starts[2:] == [2000 // PAGE_SIZE * PAGE_SIZE] * 2


def test_the_example_that_explains_the_plan():
    for changed, start in ((6200, 6016), (3000, 46 * PAGE_SIZE - 10 * 128)):
        cache, tokens = make([129] * 10 + [None]), [*range(6500)]
        run(cache, tokens)
        (prefix,) = cache.prefixes.all()
        assert {*prefix.end_snapshots, *prefix.extra_snapshots} == {94, 99, 100, 101}
        tokens[changed] -= 1
        assert run(cache, tokens) == start


def test_prefixes_that_share_their_pages_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("sash.cache.prefix.MAX_PREFIX_PAGES", 100)
    cache = make([4, None])
    for question in range(20):
        run(cache, [*range(19 * PAGE_SIZE), *[question] * 70])
    assert len(cache.prefixes.all()) == 5


def test_spare_windows_go_before_what_a_next_turn_needs():
    sizes, first, second = [100] * 10 + [None], [*range(5000)], [*range(1, 5001)]
    roomy = make(sizes)
    run(roomy, first)
    (prefix,) = roomy.prefixes.all()
    spare = cached_pages(prefix, 0) - 3
    assert spare >= 2
    needed = roomy.bytes_needed(roomy.cold(5000), 5000)
    budget = roomy.used_bytes + needed - spare * roomy.pool.page_bytes[0]
    cache = make(sizes, budget)
    run(cache, first)
    run(cache, second)
    assert cached_pages(cache.prefixes.all()[0], 0) < cached_pages(prefix, 0)
    assert run(cache, [*first, 7]) == 5000 // PAGE_SIZE * PAGE_SIZE
