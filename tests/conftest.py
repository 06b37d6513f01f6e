import functools
import importlib
import os
import re
import sys
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

import chatting
import sash
import sash.checkpoint.source  # which mends the hub's timeout, for the tests' own downloads too
import support
from encoder_models import save_encoder
from mock_hub import hub  # noqa: F401 (a fixture)
from sash.kernels.paths import available_paths
from styles import STYLES

HAS_GPU = torch.cuda.is_available()
NATIVE_PATHS = available_paths()[:-1]

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws numbers that it finds in the source, so any edit would change its examples.
providers._get_local_constants = providers._get_imported_constants = lambda *_: Constants()


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.setenv("SASH_KERNEL", available_paths()[0])  # on the CPU, unless a test asks
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def _on_paths(*names):
    def use(request, monkeypatch, _same_start):
        monkeypatch.setenv("SASH_KERNEL", request.param)
        on_gpu = request.param == "triton" and HAS_GPU
        if on_gpu:  # many engines may be alive at once, and each reserves its cache
            monkeypatch.setattr(
                "sash.kernels.torch_arrays.TorchArrays.free_bytes", lambda _: 1 << 28
            )
        elif request.param == "triton":
            if request.node.get_closest_marker("long"):
                pytest.skip("too long for the interpreter")
            importlib.import_module("interpreter").mend()
        # The test's own tensors, and its oracles, go where the path runs.
        with torch.device("cuda") if on_gpu else nullcontext():
            yield request.param

    return pytest.fixture(use, params=names)


path = _on_paths(*NATIVE_PATHS, "reference", "triton")
fast_path = _on_paths(*NATIVE_PATHS, "triton")
native_path = _on_paths(*NATIVE_PATHS)
triton_path = _on_paths("triton")


def pytest_collection_modifyitems(items):
    """The models of instruction sets are slow, so they run only the tests of arithmetic. A path
    that only adds VNNI to another runs those of quantized weights."""

    def wanted(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        paths = " ".join(v for v in values if isinstance(v, str) and v in NATIVE_PATHS)
        tests = "test_formats|test_selfcheck" if "vnni" in paths else "kernels/"
        is_limited = "vnni" in paths or "_model" in paths
        return not is_limited or re.search(f"{tests}|quantize|same_bits", item.nodeid.split("[")[0])

    items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a seeded checkpoint, once for each set of arguments."""
    made = {}

    def make(family, **overrides):
        key = repr((family, sorted(overrides.items())))
        if key not in made:
            with torch.device("cpu"):
                made[key] = support.save_tiny(tmp_path_factory.mktemp(family), family, **overrides)
        return made[key]

    return make


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    made = {}

    def make(family, **overrides):
        if (key := repr((family, overrides))) not in made:
            made[key] = save_encoder(tmp_path_factory.mktemp(family), family, **overrides)
        return made[key]

    return make


@pytest.fixture(scope="session")
def chat_model(tiny, tmp_path_factory):
    """The folder of a tiny model with a style's template and tokens."""

    @functools.cache
    def make(style):
        sizes = {"vocab_size": chatting.VOCABULARY, "num_hidden_layers": 1}
        target = tmp_path_factory.mktemp("chat")
        return chatting.save_chat_model(tiny("mistral", **sizes), target, STYLES[style])

    return make


@pytest.fixture
def load(chat_model):
    return lambda style, **options: sash.LLM(chat_model(style), **options)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, and gives its exit code, stdout and stderr."""
    from sash.cli import main

    def call(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        monkeypatch.setattr(sys, "argv", ["sash", *map(str, arguments)])
        with (tmp_path / "stdin").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            with pytest.raises(SystemExit) as end:
                main()
        return end.value.code, *capsys.readouterr()

    return call
