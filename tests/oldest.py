"""Runs every command on the oldest release of each dependency. `make oldest` installs those.

With `--pins` it prints them instead. It needs nothing that Sash itself does not.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "tests/cache/stale-1/model.gguf"
SASH = [sys.executable, "-c", "from sash.cli import main; main()"]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": ["up", "down"]}}}
BODY = {"messages": [{"role": "user", "content": "a"}], "response_format": SCHEMA}


def pins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [
        line.partition(",")[0].replace(">=", "==")
        for line in [*project["dependencies"], *project["optional-dependencies"]["plot"]]
    ]


def run(*arguments, status=0):
    done = subprocess.run([*SASH, *map(str, arguments)], input="a", capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


def check_commands(folder):
    for command in ("", *"generate chat embed serve batch models pull plan".split(), "probe reach"):
        assert "Usage" in run(*command.split(), "--help")
    run("generate", status=2)
    flags = ["--max-tokens=3", "--ignore-eos", "--kv-budget=9MB", "--stop=z", "--streaming=4+60"]
    assert len(json.loads(run("generate", MODEL, "b", *flags, "--json"))["tokens"]) == 3
    run("chat", MODEL, "--max-tokens=3", "--resume", folder / "chat")
    assert isinstance(json.loads(run("models", "--json")), list)
    run("plan", "EleutherAI/gpt-neo-125m", "--context=2k", "--plot", folder / "plan.png")
    request = {"custom_id": "a", "url": "/v1/chat/completions", "body": BODY}
    (folder / "a.jsonl").write_text(json.dumps(request))
    run("batch", MODEL, folder / "a.jsonl")


def check_server():
    command = [*SASH, "serve", MODEL, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"(http://\S+)/v1", server.stderr.readline())[1]
            for path in ("/v1/models", "/metrics", "/openapi.json"):
                urllib.request.urlopen(url + path).close()
            data, headers = json.dumps(BODY).encode(), {"content-type": "application/json"}
            request = urllib.request.Request(f"{url}/v1/chat/completions", data, headers)
            with urllib.request.urlopen(request) as response:
                text = json.load(response)["choices"][0]["message"]["content"]
            assert json.loads(text) in ("up", "down")
        finally:
            server.terminate()


if __name__ == "__main__":
    if sys.argv[1:] == ["--pins"]:
        print(*pins())
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["HF_HUB_CACHE"] = scratch
            check_commands(Path(scratch))
        check_server()
