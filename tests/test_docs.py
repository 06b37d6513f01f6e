"""The Python examples of each page run, one after another, and so do the scripts."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.hub
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


@pytest.mark.hub
@pytest.mark.parametrize("command", ["drop_in.py", "own_decoder.py", "endless_stream.py 20"])
def test_scripts(command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", command.split())
    runpy.run_path(str(ROOT / "examples" / command.split()[0]), run_name="__main__")
    assert capsys.readouterr().out.strip()
