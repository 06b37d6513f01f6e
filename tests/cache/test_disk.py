"""`cache_dir`."""

import errno
import fcntl
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import sash
from drafting import same
from sash.cache.folder import CacheFolder
from support import assert_pages_conserved, edited, token_ids

HERE = Path(__file__).parent
DOCUMENT = token_ids(700)
OPTIONS = {"max_tokens": 70, "temperature": 0, "ignore_eos": True}


def entries(folder):
    return sorted(path for path in folder.glob("*/*") if len(path.name) == 64)


def bytes_on_disk(folder):
    return sum(max(512 * s.st_blocks, s.st_size) for s in map(Path.stat, folder.rglob("*")))


def in_new_engine(model, folder, prompt=DOCUMENT, **options):
    llm = sash.LLM(model, cache_dir=folder, **options)
    out = llm.generate(prompt, **OPTIONS)
    assert_pages_conserved(llm.cache)
    llm.engine.folder.flush()
    return out


@pytest.fixture
def model(tiny):
    return tiny("gemma2", layout="LGL", sliding_window=100)


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("gemma2", "LG", {}),
        ("gemma2", "GL", {"dtype": "bfloat16", "chunk_size": 50}),
        ("gemma2", "LL", {"kv_dtype": "int8"}),
        ("gemma2", "GG", {}),
        ("llama", None, {"streaming": sash.Window(100, first=4)}),
    ],
)
def test_a_new_engine_reuses_as_much_as_the_old_one(tiny, tmp_path, family, layout, options):
    model = tiny(family, layout=layout, sliding_window=100) if layout else tiny(family)
    reply = in_new_engine(model, tmp_path / "first", **options).tokens
    for index, prompt in enumerate(
        [DOCUMENT, DOCUMENT + reply + [5] * 80, [*DOCUMENT[:650], 5, *DOCUMENT[651:]]]
    ):
        old = sash.LLM(model, **options)
        old.generate(DOCUMENT, **OPTIONS)
        expected = old.generate(prompt, **OPTIONS)
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(index))
        out = in_new_engine(model, folder, prompt, **options)
        assert same(out, sash.LLM(model, reuse=False, **options).generate(prompt, **OPTIONS))
        assert out.stats.reused_tokens >= expected.stats.reused_tokens > 0


def test_pages_cross_to_the_disk_on_every_path(path, tiny, tmp_path):
    def answer():
        llm = sash.LLM(tiny("gemma2", layout="LG"), cache_dir=tmp_path, dtype="bfloat16")
        out = llm.generate(DOCUMENT[:70], max_tokens=1)
        llm.engine.folder.flush()
        return out

    cold, warm = answer(), answer()
    assert (warm.stats.reused_tokens, warm.tokens) == (64, cold.tokens)


@pytest.mark.parametrize("seed", range(4))
def test_evicted_pages_come_back_under_tight_budgets(model, tmp_path, seed):
    rng, plain = random.Random(seed), sash.LLM(model, reuse=False)
    size = plain.cache.groups.full_attention_bytes
    budget = size(rng.choice([900, 9000]))
    llm = sash.LLM(
        model, kv_budget=size(600), chunk_size=64, cache_dir=tmp_path, cache_dir_budget=budget
    )
    documents, reused = [token_ids(500, n) for n in range(4)], 0
    for _ in range(12):
        prompts = [rng.choice(documents)[: rng.randint(300, 500)] for _ in range(rng.randint(1, 3))]
        outputs = llm.generate_many(prompts, **OPTIONS)
        assert all(map(same, outputs, plain.generate_many(prompts, **OPTIONS)))
        assert_pages_conserved(llm.cache)
        llm.engine.folder.flush()
        assert bytes_on_disk(tmp_path) <= budget
        reused += outputs[0].stats.reused_tokens
        llm.clear_cache() if rng.random() < 0.5 else None
    assert reused


def test_a_page_is_read_back_before_it_has_been_written(model, tmp_path):
    llm = sash.LLM(model, cache_dir=tmp_path)
    llm.engine.folder.flush()
    with (tmp_path / "sash-pages-1" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as another process may
        cold = llm.generate(DOCUMENT, **OPTIONS)
        llm.clear_cache()
        warm = llm.generate(DOCUMENT, **OPTIONS)
        assert len(entries(tmp_path)) == 1  # the weights' digest
    assert (same(cold, warm), warm.stats.reused_tokens > 400) == (True, True)


def test_a_slow_disk_costs_one_line(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sash.cache.folder._MAX_QUEUED_BYTES", 1)
    llm = sash.LLM(model, cache_dir=tmp_path)
    llm.engine.folder.flush()
    with (tmp_path / "sash-pages-1" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        llm.generate(DOCUMENT, **OPTIONS)
    assert ["cannot keep up" in line for line in caplog.messages] == [True]


def test_the_weights_digest_outlasts_the_pages(model, tmp_path):
    for seed in range(3):
        in_new_engine(model, tmp_path, token_ids(700, seed), cache_dir_budget=300_000)
        assert min(path.stat().st_size for path in entries(tmp_path)) < 100


def test_salts_models_and_settings_share_nothing(model, tiny, tmp_path):
    in_new_engine(model, folder := tmp_path / "cache")
    twin = shutil.copytree(model, tmp_path / "twin")
    assert in_new_engine(twin, folder).stats.reused_tokens
    weights, before = twin / "model.safetensors", (twin / "model.safetensors").stat()
    with weights.open("r+b") as file:  # in place, and with its old time
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not in_new_engine(twin, folder).stats.reused_tokens
    other = edited(model, tmp_path / "other", rms_norm_eps=1e-3)
    assert not in_new_engine(other, folder).stats.reused_tokens
    for options in ({"dtype": "float16"}, {"quantize": "int8"}):
        assert not in_new_engine(model, folder, **options).stats.reused_tokens

    def reused_with(salt):
        engine = sash.LLM(model, cache_dir=folder).engine
        engine.add(replace(engine.inputs.text([DOCUMENT], {"max_tokens": 1})[0], salt=salt))
        while not (stats := [update.stats for update in engine.step() if update.stats]):
            pass
        engine.folder.flush()
        return stats[0].reused_tokens > 0

    assert [reused_with(salt) for salt in "aba"] == [False, False, True]


def flipped(path, _):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flipped,
        lambda path, _: os.truncate(path, 50),
        lambda path, _: path.write_bytes(path.read_bytes() + b"a"),
        lambda path, others: shutil.copy(others[others.index(path) - 1], path),
    ],
    ids=["flipped", "cut", "longer", "foreign"],
)
def test_a_damaged_entry_costs_a_miss_and_a_line(model, tmp_path, caplog, damage):
    cold = in_new_engine(model, tmp_path)
    (tmp_path / "sash-pages-1" / "notes.txt").write_text("mine")
    by_size = sorted(entries(tmp_path), key=lambda path: path.stat().st_size)
    for path in by_size[::2]:
        damage(path, by_size)
    assert same(in_new_engine(model, tmp_path), cold)
    assert caplog.messages
    assert all("it is corrupt" in line for line in caplog.messages)
    caplog.clear()
    mended = in_new_engine(model, tmp_path)
    assert (same(mended, cold), mended.stats.reused_tokens, caplog.messages) == (True, 640, [])
    in_new_engine(model, tmp_path, cache_dir_budget=1)
    assert not entries(tmp_path)
    assert (tmp_path / "sash-pages-1" / "notes.txt").read_text() == "mine"


WRITER = """
import resource, signal, sys, sash
model, folder, budget, file_limit = sys.argv[1:]
llm = sash.LLM(model, cache_dir=folder, cache_dir_budget=int(budget), threads=1)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(file_limit), -1))
for line in sys.stdin:
    print(llm.generate(list(map(int, line.split())), max_tokens=1).logprobs, flush=True)
"""


def writer(model, folder, budget=1 << 30, file_limit=-1):
    command = [sys.executable, "-c", WRITER, model, folder, str(budget), str(file_limit)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def spelt(prompt):
    return " ".join(map(str, prompt)) + "\n"


def test_a_process_finishes_its_writes_before_it_exits(model, tmp_path):
    assert writer(model, tmp_path / "new").communicate(spelt(DOCUMENT))[1] == ""
    assert in_new_engine(model, tmp_path / "new").stats.reused_tokens > 400
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_a_disk_that_takes_no_more_costs_one_line(model, tmp_path):
    out, err = writer(model, tmp_path, file_limit=1000).communicate(spelt(DOCUMENT))
    assert out == f"{sash.LLM(model).generate(DOCUMENT, max_tokens=1).logprobs}\n"
    assert err.startswith("cannot write to the cache folder")
    assert len(err.splitlines()) == 1
    assert bytes_on_disk(tmp_path) < 20_000


def test_processes_share_the_folder_and_are_killed_at_random(model, tmp_path):
    rng, plain = random.Random(0), sash.LLM(model, reuse=False)
    prompts = [token_ids(400, seed) for seed in range(6)]
    expected = [f"{plain.generate(prompt, max_tokens=1).logprobs}\n" for prompt in prompts]
    budget = plain.cache.groups.full_attention_bytes(1500)
    for _ in range(3):
        processes = [(writer(model, tmp_path, budget), rng.sample(range(6), 6)) for _ in range(2)]
        for process, order in processes:
            process.stdin.write("".join(spelt(prompts[index]) for index in order))
            process.stdin.flush()
        for process, order in processes:
            for index in order[: rng.randint(1, 5)]:
                assert process.stdout.readline() == expected[index]
            time.sleep(rng.random() / 100)
            process.kill()
            assert process.communicate()[1] == ""
        assert entries(tmp_path)
        assert bytes_on_disk(tmp_path) <= budget


def test_the_folder_may_be_deleted_while_it_is_used(model, tmp_path):
    llm = sash.LLM(model, cache_dir=tmp_path / "cache")
    llm.engine.folder.flush()
    shutil.rmtree(tmp_path / "cache")
    llm.generate(DOCUMENT, max_tokens=1)
    llm.engine.folder.flush()
    assert in_new_engine(model, tmp_path / "cache").stats.reused_tokens


def test_a_folder_that_cannot_be_used_is_refused_before_the_model_is_read(tmp_path):
    (tmp_path / "file").touch()
    for options, message in (
        ({"cache_dir": tmp_path / "file" / "cache"}, "cannot write to the cache folder"),
        ({"cache_dir": tmp_path, "reuse": False}, "reuse=False"),
        ({"cache_dir_budget": 1}, "needs a cache_dir"),
        ({"cache_dir": 1}, "must be the path of a folder"),
    ):
        with pytest.raises(sash.SashError, match=message):
            sash.LLM(tmp_path / "no model", **options)


def test_a_folder_of_format_1_still_opens(monkeypatch, tmp_path):
    monkeypatch.setenv("SASH_KERNEL", "portable")
    prompt = [n * n % 31 for n in range(70)]
    expected = sash.LLM(HERE / "format-1").generate(prompt, max_tokens=5)
    folder = shutil.copytree(HERE / "folder-1", tmp_path / "cache")
    out = sash.LLM(HERE / "format-1", cache_dir=folder).generate(prompt, max_tokens=5)
    assert (out.tokens, out.stats.reused_tokens) == (expected.tokens, 64)
    # Another processor may have rounded the stored keys differently.
    assert out.logprobs == pytest.approx(expected.logprobs, abs=0.02)


def random_options(rng):
    family, layout = rng.choice([("llama", None), *(("gemma2", x) for x in ("LG", "GL", "LL"))])
    options = {"chunk_size": rng.choice([30, 64, 512]), "speculate": rng.random() < 0.5}
    if layout != "LL" and rng.random() < 0.6:
        options["streaming"] = sash.Window(rng.choice([40, 252]), first=rng.choice([0, 4, 70]))
    if rng.random() < 0.3:
        options["kv_dtype"] = "int8"
    return family, {"layout": layout, "sliding_window": 100} if layout else {}, options


@pytest.mark.parametrize("seed", range(24))
def test_an_idle_engine_holds_only_retained_pages_under_any_options(
    tiny, tmp_path, monkeypatch, seed
):
    family, overrides, options = random_options(rng := random.Random(seed))
    monkeypatch.setattr("sash.cache.disk._ROUND_BYTES", rng.choice([1, 60_000, 1 << 25]))
    model = tiny(family, **overrides)
    plain = sash.LLM(model, reuse=False, **options)
    options["kv_budget"] = plain.cache.groups.full_attention_bytes(rng.choice([600, 3000]))
    options |= rng.choice([{"cache_dir": tmp_path}] * 4 + [{}, {"reuse": False}])
    if options["speculate"] and rng.random() < 0.4:
        options |= {"draft": model, "kv_budget": 3 * options["kv_budget"]}
    llm, documents = sash.LLM(model, **options), [token_ids(450, n) for n in range(3)]
    asked = OPTIONS | {"max_tokens": 9}
    for _ in range(8):
        prompts = [
            rng.choice(documents)[: rng.choice([150, 300, 450])] for _ in range(rng.randint(1, 3))
        ]
        (abandoned,) = llm.inputs.text([rng.choice(documents)], asked)
        llm.engine.add(abandoned), llm.engine.step(), llm.engine.abort(abandoned.id)
        outputs = llm.generate_many(prompts, **asked)
        assert all(map(same, outputs, plain.generate_many(prompts, **asked)))
        assert_pages_conserved(llm.cache)
        assert (stats := llm.engine.stats()).used_bytes == stats.cached_bytes
        if rng.random() < 0.4:
            llm.clear_cache()


def test_a_prefix_is_read_in_rounds_and_only_its_request_waits(model, tmp_path, monkeypatch):
    cold = in_new_engine(model, tmp_path)
    llm, resume, read, reads = (
        sash.LLM(model, cache_dir=tmp_path),
        threading.Event(),
        CacheFolder.read,
        [],
    )
    monkeypatch.setattr("sash.cache.disk._ROUND_BYTES", 1)
    monkeypatch.setattr(
        CacheFolder, "read", lambda *a: resume.wait(30) and (reads.append(a) or read(*a))
    )
    waiting = llm.inputs.text([DOCUMENT] * 3, OPTIONS)
    for request in waiting:
        llm.engine.add(request)
    assert len(llm.generate(token_ids(100, 1), **OPTIONS).tokens) == 70
    assert (llm.engine.stats().waiting, reads) == (3, [])
    resume.set()
    warm = llm.generate(DOCUMENT, **OPTIONS)
    assert (same(warm, cold), warm.stats.reused_tokens) == (True, 640)
    assert len(reads) == len(set(reads)) == 12  # ten global pages and a window, for all four


def test_requests_that_wait_together_do_not_evict_each_others_prefixes(
    model, tmp_path, monkeypatch
):
    documents = [token_ids(700, seed) for seed in range(5)]
    for document in documents:
        peak = in_new_engine(model, tmp_path, document).stats.kv_bytes
    monkeypatch.setattr("sash.cache.disk._ROUND_BYTES", 1)
    llm = sash.LLM(model, cache_dir=tmp_path, kv_budget=3 * peak // 2)
    assert [out.stats.reused_tokens for out in llm.generate_many(documents, **OPTIONS)] == [640] * 5


LIVES = """
import atexit, multiprocessing, os, sys, threading, sash
model, folder, life = sys.argv[1:]
llm = sash.LLM(model, cache_dir=folder)
llm.generate([1] * 100, max_tokens=1)
prompt = list(map(int, input().split()))
work = lambda: llm.generate(prompt, max_tokens=1)
if life == "fork":
    os.wait() if os.fork() else work()
elif life == "multiprocessing":
    multiprocessing.get_context("fork").Process(target=work).start()
elif life == "atexit":
    atexit.register(work)
else:
    threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
"""


@pytest.mark.parametrize("life", ["fork", "multiprocessing", "atexit", "late thread"])
def test_pages_are_written_however_a_process_lives(model, tmp_path, life):
    command = [sys.executable, "-W", "ignore", "-c", LIVES, model, tmp_path, life]
    done = subprocess.run(
        command, input=spelt(DOCUMENT), capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert in_new_engine(model, tmp_path).stats.reused_tokens == 640


def test_a_small_disk_keeps_room_and_the_newest_pages(model, tmp_path, monkeypatch):
    size, usage = 1_000_000, shutil.disk_usage(tmp_path)

    def small_disk(_):
        return usage._replace(total=size, free=size - bytes_on_disk(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    for seed in range(6):
        in_new_engine(model, tmp_path, token_ids(700, seed))
        assert bytes_on_disk(tmp_path) <= 0.9 * size
    reused = [in_new_engine(model, tmp_path, token_ids(700, s)).stats.reused_tokens for s in (5, 0)]
    assert reused[0] > reused[1] == 0


def test_a_lock_that_is_never_let_go_costs_one_wait_and_one_line(
    model, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("sash.cache.folder._LOCK_SECONDS", 0.05)
    in_new_engine(model, tmp_path)
    with (tmp_path / "sash-pages-1" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert in_new_engine(model, tmp_path, DOCUMENT + DOCUMENT).stats.reused_tokens
    assert ["does not let go of its lock" in line for line in caplog.messages] == [True]


def test_a_lock_that_fails_leaks_no_descriptor(model, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    in_new_engine(model, tmp_path)
    opened = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    assert not any(path.startswith(str(tmp_path)) for path in opened)


def test_a_folder_within_its_budget_is_not_listed(model, tmp_path, monkeypatch):
    in_new_engine(model, tmp_path)
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(str(path)) or scandir(path))
    assert in_new_engine(model, tmp_path, DOCUMENT + DOCUMENT).stats.reused_tokens
    assert str(tmp_path / "sash-pages-1") not in listings
