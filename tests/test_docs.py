"""The Python examples of each page run, one after another, and so do the scripts."""

import re
import runpy
import shlex
import subprocess
import sys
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
@pytest.mark.parametrize(
    "command",
    ["drop_in.py", "own_decoder.py", "endless_stream.py 20", f"ask_folder.py {ROOT}/examples Why?"],
)
def test_scripts(command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", command.split())
    runpy.run_path(str(ROOT / "examples" / command.split()[0]), run_name="__main__")
    assert capsys.readouterr().out.strip()


def test_the_recall_example_runs(tmp_path):
    options = ["--steps", "4", "--seeds", "1", "--plot", tmp_path / "recall.png"]
    subprocess.run([sys.executable, ROOT / "examples/recall.py", *options], check=True)
    assert (tmp_path / "recall.png").stat().st_size


@pytest.mark.hub
def test_the_readme_s_commands_run(run, monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = re.findall(r"^sash (?!serve)(.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(lines) > 2
    for line in lines:
        code, out, err = run(*shlex.split(line, comments=True), stdin=b"Say hello.\n")
        assert (code, bool(out.strip())) == (0, True), err


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, file, anchor)
