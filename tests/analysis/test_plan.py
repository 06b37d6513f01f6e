import json
import subprocess
import sys

import pytest

import sash
import support
from support import token_ids

SHAPE = ["--layers", 32, "--kv-heads", 8, "--head-dim", 128, "--dtype", "float16"]


@pytest.fixture
def plan(run):
    def call(*arguments):
        code, out, err = run("plan", *arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    return call


@pytest.mark.parametrize(
    ("layout", "short", "long"),
    [
        ([], 4.295, 17.180),
        (["--window", 4096], 0.537, 0.537),
        (["--window", "4k", "--pattern", "LG"], 2.416, 8.858),
        (["--window", 1024, "--pattern", "LLLLLG"], 0.784, 2.798),
    ],
    ids=str,
)
def test_cache_sizes(plan, run, layout, short, long):
    for context, gigabytes in (("32k", short), ("128K", long), ("131,072", long)):
        assert round(plan(*SHAPE, *layout, "--context", context)["kv_bytes"] / 1e9, 3) == gigabytes
        assert f"{gigabytes:.3f} GB" in run("plan", *SHAPE, *layout, "--context", context)[1]


def test_reads_pairs_and_reach(plan, run):
    full, uniform, mixed, _ = plan(*SHAPE, "--window", 4096, "--context", "64k", "--compare")
    assert [kind["read_bytes_per_layer"] for kind in mixed["kinds"]] == [16_777_216, 268_435_456]
    assert (uniform["receptive_field"], uniform["worst_replay"]) == (131_041, 131_040)
    assert (full["receptive_field"], full["worst_replay"]) == (None, 0)
    assert full["attention_flops"] == 32 * 4 * 8 * 128 * (65_536 * 65_537 // 2)
    _, shown, _ = run("plan", *SHAPE, "--window", 4096, "--context", "32k")
    assert all(figure in shown for figure in ("76.6%", "0.537 GB (0.500 GiB)", "131,041"))


@pytest.mark.parametrize("family", support.TINY)
def test_the_allocation_is_the_engine_s(plan, tiny, family):
    for context, chunk, options in (
        (500, 512, {}),
        (333, 70, {"dtype": "bfloat16"}),
        (129, 33, {"kv_dtype": "int8"}),
    ):
        llm = sash.LLM(tiny(family), chunk_size=chunk, reuse=False, **options)
        flags = [
            arg for key, value in options.items() for arg in (f"--{key.replace('_', '-')}", value)
        ]
        predicted = plan(tiny(family), "--context", context, "--chunk-size", chunk, *flags)
        measured = llm.generate(token_ids(context), max_tokens=1).stats.kv_bytes
        assert predicted["allocated_kv_bytes"] == measured


def test_what_fits_is_what_the_engine_admits(plan, tiny):
    folder, budget = tiny("gemma2"), 500_000
    weights = plan(folder, "--context", 1)["weight_bytes"]
    matrices = (
        weight for weight in support.load_transformers(folder).parameters() if weight.ndim > 1
    )
    assert weights == sum(matrix.nbytes for matrix in matrices)
    fit = plan(folder, "--context", 100, "--memory", f"{weights + budget}B")["fit"]
    llm = sash.LLM(folder, kv_budget=budget)
    assert (
        fit["streams"] == budget // llm.generate(token_ids(100), max_tokens=1).stats.full_kv_bytes
    )
    llm.generate(token_ids(fit["longest_context"]), max_tokens=1)
    with pytest.raises(sash.SashError, match="too long"):
        llm.generate(token_ids(fit["longest_context"] + 1), max_tokens=1)


def test_the_model_s_own_limit_and_layout(plan, tiny):
    for family, longest in (("gpt_neo", 512), ("mistral", None)):
        cost = plan(tiny(family), "--pattern", "L", "--context", 9, "--memory", "1GB")
        assert cost["fit"]["longest_context"] == cost["max_length"] == longest
    compared = plan(tiny("olmo3", num_hidden_layers=8), "--context", 9, "--compare")
    assert [cost["name"] for cost in compared] == ["Its own", "Full", "Uniform", "1:1", "5:1"]


def test_gb_is_not_gib(plan):
    for memory, count in (("24GB", 24 * 10**9), ("24 gib", 24 << 30), ("1.5TB", 15 * 10**11)):
        fit = plan(*SHAPE, "--window", 9, "--context", 9, "--memory", memory)["fit"]
        assert (fit["memory_bytes"], fit["longest_context"]) == (count, None)


def test_a_shape_needs_no_torch(tmp_path):
    arguments = ["plan", *map(str, SHAPE), "--context", "1M", "--plot", str(tmp_path / "a.png")]
    program = "import sys; sys.modules['torch'] = None; import sash.cli; sash.cli.main()"
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*SHAPE, "--window", 8, "--pattern", "LLX"], "only the letters L and G"),
        ([*SHAPE, "--pattern", "LG"], "needs a window"),
        ([*SHAPE, "--window", 8, "--pattern", "G"], "no local layer"),
        ([*SHAPE, "--window", 8, "--pattern", "L" * 33], "longer than the 32 layers"),
        ([*SHAPE, "--window", 0], "above 0"),
        ([*SHAPE, "--context", "-4k"], "above 0"),
        ([*SHAPE, "--context", "17M"], "the planner goes to 16,777,216"),
        ([*SHAPE, "--layers", 0], "--layers"),
        ([*SHAPE, "--heads", 12], "not a multiple"),
        ([*SHAPE, "--memory", "24"], "needs a number and a unit"),
        ([*SHAPE, "--weights", "7B"], "not a count of parameters"),
        ([*SHAPE, "--compare"], "needs a --window"),
        ([*SHAPE, "--compare", "--pattern", "LG"], "cannot go with --pattern"),
        ([*SHAPE, "--plot", "a.doc"], ".png, .svg or .pdf"),
        ([*SHAPE, "--plot", "/no/such/a.png"], "no folder"),
        (["a/model", *SHAPE], "--layers contradicts MODEL"),
        (SHAPE[:2], "lacks --kv-heads, --head-dim"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(run, monkeypatch, arguments, message):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)
    code, out, err = run("plan", "--context", 100, *arguments)
    assert (code != 0, out) == (True, "")
    assert message in err


def test_it_says_whether_a_model_fits_and_with_which_option(run, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "dtype": "bfloat16"}')
    for memory, verdict in (
        ("16G", "It fits in 16.000 GB."),
        ("15G", "With --kv-dtype int8 it would"),
        ("9G", "With --quantize int8 it would"),
        ("5G", "With --quantize int4 it would"),
        ("2G", "It does not fit in 2.000 GB. No option would."),
    ):
        code, out, _ = run("plan", tmp_path, "--memory", memory)
        assert (code, "Total" in out, verdict in out.splitlines()[-1]) == (0, True, True), out
