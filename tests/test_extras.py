"""The engine, the commands and the server need no optional package, and the rest names its own."""

import re
import subprocess
import sys

import httpx
import pytest

import sash
from serving import SASH, as_process
from support import with_tokenizer

HEAVY = {"torch", "transformers", "triton"}
REPORT_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_tokenizer(tiny("gemma3_text"), tmp_path_factory.mktemp("lean"))


def imported(report):
    packages = set(re.findall(r"^import time:.*\| +(\w+)", report, re.MULTILINE))
    assert "sash" in packages
    return packages


@pytest.mark.parametrize(
    "command",
    [
        "generate {} a --max-tokens 3 --quantize int8 --temperature 1",
        "chat {} --max-tokens 3 --resume saved",
        "plan {} --context 100 --plot plan.png",
        "probe reach {} --context 40",
    ],
    ids=lambda command: command.split()[0],
)
def test_no_command_imports_torch_or_transformers(model, tmp_path, monkeypatch, command):
    monkeypatch.delenv("SASH_KERNEL")
    for name, value in REPORT_IMPORTS.items():
        monkeypatch.setenv(name, value)
    arguments = [SASH, *command.format(model).split()]
    done = subprocess.run(arguments, input="a\n", capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-500:]
    assert not HEAVY & imported(done.stderr)


def test_a_plot_names_its_extra_before_any_work(model):
    code = "import sys; sys.modules['matplotlib'] = None; from sash.cli import main; main()"
    command = [sys.executable, "-c", code, "plan", model, "--context=100", "--plot=plan.png"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "'.[plot]'" in done.stderr


def test_neither_do_the_server_and_its_workers(model, tmp_path):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "logprobs": True}
    body["response_format"] = {"type": "json_object"}
    with as_process(tmp_path / "log", model, **REPORT_IMPORTS) as (_, url):
        httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).raise_for_status()
    assert not HEAVY & imported((tmp_path / "log").read_text())


@pytest.mark.parametrize(
    ("absent", "use", "extra"),
    [
        ("torch", "sash.attention", "torch"),
        ("torch", "sash.RollingCache", "torch"),
        ("torch", "sash.Window(4).mask(8)", "torch"),
        ("torch", "sash.LLM(model, device='cuda')", "torch"),
        ("torch", "os.environ['SASH_KERNEL'] = 'reference'; sash.LLM(model)", "torch"),
        ("torch", "sash.hf", "hf"),
        ("transformers", "import sash.hf", "hf"),
    ],
)
def test_what_needs_an_extra_names_the_install_command(model, absent, use, extra):
    code = f"import os, sys; sys.modules[{absent!r}] = None; import sash; model = sys.argv[1]; "
    done = subprocess.run([sys.executable, "-c", code + use, model], capture_output=True, text=True)
    assert done.stderr.endswith(f"in Sash's folder, run pip install '.[{extra}]'\n")
    assert f"{absent} is not installed" in done.stderr


@pytest.mark.parametrize("has_driver", [False, True])
def test_a_gpu_that_cannot_be_used_is_mentioned_once(
    model, tmp_path, monkeypatch, caplog, has_driver
):
    def unusable(_):
        raise sash.SashError(f"the cause, in {tmp_path}")

    monkeypatch.delenv("SASH_KERNEL")
    monkeypatch.setattr("sash.system.machine.has_nvidia_driver", lambda: has_driver)
    monkeypatch.setattr("sash.kernels.tensor_paths.usable_gpu", unusable)
    assert [sash.LLM(model).device for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count(f"has a GPU driver: the cause, in {tmp_path}") == has_driver
