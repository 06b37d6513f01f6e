"""An image's rows have the same bits however they are scheduled, and are never another's."""

import dataclasses
import random

import pytest

import sash
from sash.cache.prefix import page_keys
from sash.engine.vision import Tower
from seeing import GREEDY, picture, says
from support import assert_pages_conserved, ctrl_c_after

OPTIONS = GREEDY | {"max_tokens": 12}
LONG = "Say more about it. " * 12


@pytest.fixture
def tower_runs(monkeypatch):
    runs, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda self, image: runs.append(1) or encode(self, image))
    return runs


def conversations(count):
    """They share their starts, and their images lie at any offset from a page."""
    rng, made = random.Random(0), [[]]
    for _ in range(count):
        start = rng.choice(made)
        start = start[: rng.randint(len(start) // 2, len(start))]
        more = [
            rng.choice(
                [picture(rng.randrange(3), (30, rng.choice([9, 30]))), "ab" * rng.randint(1, 50)]
            )
            for _ in range(3)
        ]
        made.append(start + more)
    return [[says(*parts)] for parts in made[1:]]


def bits(outputs):
    return [(out.tokens, out.logprobs) for out in outputs]


@pytest.mark.parametrize("name", ["gemma3", "gemma3-wide", "gemma4", "gemma4-causal"])
def test_bits_do_not_depend_on_chunks_batches_reuse_or_speculation(seeing, name):
    folder, asked = seeing(name), conversations(12)
    plain = sash.LLM(folder, reuse=False, speculate=False, chunk_size=4096)
    expected = bits(plain.chat(messages, **OPTIONS) for messages in asked)
    for chunk_size in (1, 50, 64, 130):
        llm = sash.LLM(folder, chunk_size=chunk_size, draft=folder if chunk_size == 64 else None)
        assert bits(llm.chat_many(asked, **OPTIONS)) == expected
        assert bits(llm.chat(messages, **OPTIONS) for messages in asked[::-1]) == expected[::-1]
        assert_pages_conserved(llm.cache)


def test_the_least_budget_that_takes_an_image_is_enough_for_it(seeing):
    folder, asked = seeing("gemma3"), [[says("x" * n, picture(n), "?")] for n in (40, 41, 100)]
    expected = bits(sash.LLM(folder).chat_many(asked, **OPTIONS))
    page, refused = min(sash.LLM(folder).cache.groups.page_bytes), 0
    for pages in range(6, 30):
        llm = sash.LLM(folder, kv_budget=pages * page, chunk_size=8)
        try:
            list(llm.engine.validated(llm.inputs.chat(m, OPTIONS)) for m in asked)  # noqa: C400
        except sash.SashError:
            refused += 1
            continue
        assert bits(llm.chat_many(asked, **OPTIONS)) == expected
        break
    assert 0 < refused < 24


@pytest.mark.parametrize("offset", [0, 49, 50, 51])
def test_images_that_differ_in_one_pixel_share_no_keys(seeing, offset):
    """With 51 letters before it, one row of the image lies in the first page."""
    first, second = picture(1, (36, 36)), picture(1, (36, 36))
    second.putpixel((35, 35), (0, 0, 0))
    llm, asked = sash.LLM(seeing("gemma3")), [says("x" * offset, second, LONG)]
    llm.chat([says("x" * offset, first, LONG)], **OPTIONS)
    out = llm.chat(asked, **OPTIONS)
    assert out.stats.reused_tokens <= llm.inputs.chat(asked, {}).images[0].block.start
    assert bits([out]) == bits([sash.LLM(seeing("gemma3")).chat(asked, **OPTIONS)])
    # Nor does text that has only the placeholders.
    tokens = llm.inputs.chat_tokens(asked, {})
    assert llm.generate(tokens, **OPTIONS).logprobs != out.logprobs


def test_a_reply_completes_the_page_in_which_an_image_starts(seeing):
    llm, options = sash.LLM(seeing("gemma4")), OPTIONS | {"max_tokens": 70}
    request = llm.inputs.chat([says(picture(1, (20, 1)))], options)
    assert request.images[0].block.start < 64
    out = llm.chat([says(picture(1, (20, 1)))], **options)
    keys = [node.key for node in llm.cache.prefixes.all()[0].path]
    assert keys[0] == llm.engine.validated(request).page_keys([*request.prompt, *out.tokens])[0]


def test_text_has_the_keys_that_it_always_had(seeing):
    llm = sash.LLM(seeing("gemma3"))
    llm.generate(tokens := list(range(200)), max_tokens=1)
    expected = [b"".join(t.to_bytes(4, "little") for t in tokens[n : n + 64]) for n in (0, 64, 128)]
    assert [node.key for node in llm.cache.prefixes.all()[0].path] == page_keys(tokens) == expected


@pytest.mark.parametrize("kept_in", ["memory", "file", "folder"])
def test_a_second_question_runs_no_tower_and_no_full_page_of_the_image(
    seeing, tmp_path, tower_runs, kept_in
):
    options = {"cache_dir": tmp_path / "pages"} if kept_in == "folder" else {}
    folder, second = seeing("gemma3-wide"), [says("x" * 70, picture(), "And?")]
    llm = sash.LLM(folder, **options)
    llm.chat([says("x" * 70, picture(), LONG * 3)], **OPTIONS)
    if kept_in != "memory":
        llm.save_cache(tmp_path / "file")
        llm.close()
        llm = sash.LLM(folder, **options)
    if kept_in == "file":
        llm.load_cache(tmp_path / "file")
    out = llm.chat(second, **OPTIONS)
    assert len(tower_runs) == 1
    assert (
        out.stats.reused_tokens == llm.inputs.chat(second, {}).images[0].block.stop // 64 * 64 > 0
    )
    assert bits([out]) == bits([sash.LLM(folder).chat(second, **OPTIONS)])
    assert not llm.chat([says("x" * 70, picture(1), "And?")], **OPTIONS).stats.reused_tokens > 64


def test_vectors_are_kept_only_for_reuse_and_only_for_their_salt(seeing, tower_runs):
    asked, llm = [says(picture())], sash.LLM(seeing("gemma3"))
    llm.chat_many([asked, [says("Other", picture())]], **OPTIONS)
    assert len(tower_runs) == 1
    llm.clear_cache()
    llm.chat(asked, **OPTIONS)
    assert len(tower_runs) == 2
    request = llm.inputs.chat(asked, {})
    salted = [llm.engine.validated(dataclasses.replace(request, salt=s)).images for s in "ab"]
    assert salted[0] != salted[1]
    forgetful = sash.LLM(seeing("gemma3"), reuse=False)
    forgetful.chat(asked, **OPTIONS)
    assert not forgetful.cache.images.in_memory


def test_other_requests_go_on_while_the_tower_runs(seeing):
    llm = sash.LLM(seeing("gemma3"), speculate=False)
    engine = llm.engine
    text, seen = (llm.inputs.chat([says(part)], OPTIONS) for part in ("hello", picture()))
    for request in (seen, text):
        engine.add(engine.validated(request))
    steps = [{update.request_id for update in engine.step()} for _ in range(5)]
    assert steps == [{text.id}] * 4 + [{text.id, seen.id}]


def test_an_interrupted_tower_starts_again(seeing):
    asked = [says(picture(), "?")]
    expected = bits([sash.LLM(seeing("gemma3")).chat(asked, **OPTIONS)])
    for lines in range(0, 85, 7):
        llm = sash.LLM(seeing("gemma3"))
        with pytest.raises(KeyboardInterrupt), ctrl_c_after(lines, "vision/tower.py"):
            llm.chat(asked, **OPTIONS)
        assert bits([llm.chat(asked, **OPTIONS)]) == expected


def test_a_file_keeps_a_note_as_large_as_many_photos(seeing, tmp_path):
    llm, note = sash.LLM(seeing("gemma3")), "é" + "x" * 101_000_000
    llm.save_cache(tmp_path / "file", note)
    is_whole = llm.load_cache(tmp_path / "file") == note
    assert is_whole
