from hypothesis import given, settings
from hypothesis import strategies as st

from sash import Window
from sash.topology import KeyShape, Topology


def stack(sizes, kv_source=None):
    shapes = tuple(KeyShape(Window.of(size), 8, 128) for size in sizes)
    return Topology(shapes, tuple(kv_source or range(len(sizes))))


@st.composite
def layouts(draw):
    sizes = draw(st.lists(st.sampled_from([None, 1, 2, 3, 5]), min_size=1, max_size=6))
    return sizes, [sizes.index(s) if draw(st.booleans()) else i for i, s in enumerate(sizes)]


def trace(sizes, kv_source, length, wanted, held):
    """Follows every dependency, one row at a time."""
    needed, keys, result = set(range(wanted, length)), [set() for _ in sizes], []
    for layer in reversed(range(len(sizes))):
        size = sizes[layer] or length
        keys[kv_source[layer]] |= {j for i in needed for j in range(length) if i - size < j <= i}
        writes = keys[layer]
        if writes and min(writes) in held[layer]:
            writes = writes - set(held[layer])
        result.append((needed, writes))
        needed = needed | writes
    return result[::-1]


@settings(max_examples=400)
@given(layouts(), st.integers(1, 30), st.data())
def test_the_cone_is_exactly_the_rows_that_matter(layout, length, data):
    wanted = data.draw(st.integers(0, length - 1))
    bounds = st.integers(0, length)
    held = [range(data.draw(bounds), data.draw(bounds)) for _ in layout[0]]
    cone = stack(*layout).cone(length, wanted, held)
    rows = [(set(range(queries, length)), set(range(writes, length))) for queries, writes in cone]
    assert rows == trace(*layout, length, wanted, held)


def test_the_last_global_layer_writes_every_key_but_asks_few_queries():
    assert stack([4, None, 4]).cone(100, 99) == [(0, 0), (96, 0), (99, 96)]


def test_with_global_keys_cached_the_replay_is_the_sum_of_the_local_windows():
    topology = stack([4, None, 4, 4, None])
    held = [range(100 if shape.window.is_global else 0) for shape in topology.shapes]
    assert min(topology.cone(101, 100, held)[0]) == 100 - 3 * 3


def test_published_figures():
    assert stack([4096] * 32).receptive_field == 131_041
    assert stack([4096, None]).receptive_field is None
    assert stack([None] * 32).cache_bytes(32_768, 2) == 4_294_967_296
    assert stack([4096] * 32).cache_bytes(131_072, 2) == 536_870_912
    assert stack([1024] * 27 + [None] * 5).cache_bytes(32_768, 2) == 784_334_848
    assert round(1 - stack([4096]).pairs(32_768) / stack([None]).pairs(32_768), 3) == 0.766


def test_a_layer_that_reads_lower_keys_adds_no_cache():
    assert stack([4, 4], [0, 0]).cache_bytes(100, 2) == stack([4]).cache_bytes(100, 2)
    assert stack([4, 4], [0, 0]).receptive_field == 4
