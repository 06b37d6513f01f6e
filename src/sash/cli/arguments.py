"""The arguments that the commands share."""

import select
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sash.cli.terminal import console
from sash.errors import SashError
from sash.system import extras

_PATIENCE_SECONDS = 1.0

Model = Annotated[
    str, Argument(help="A folder, a GGUF file, org/repo, org/repo:Q4_K_M or ollama:NAME.")
]


def _plot_path(text: str) -> Path:
    """Checked before the work, which may be long."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("the name must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise BadParameter(f"there is no folder {path.parent}")
    extras.require("plot", "--plot")
    return path


Plot = Annotated[Path | None, Option(parser=_plot_path, metavar="PATH", help="Also draw it there.")]
AsJson = Annotated[bool, Option("--json", help="Print the whole output as JSON.")]


def read_text(path: str) -> str:
    """UTF-8, without a byte-order mark and with plain line ends. `-` is standard input."""
    source = sys.stdin.fileno() if path == "-" else Path(path)
    try:
        with open(source, encoding="utf-8-sig", closefd=path != "-") as file:
            return file.read()
    except OSError as error:
        raise SashError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SashError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error


def piped_text(files: Sequence[str]) -> str:
    """What a pipe or a redirection gives on standard input, unless `files` already names it."""
    if files.count("-") > 1:
        raise SashError("standard input can be read only once")
    if "-" in files or sys.stdin is None or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
        console.print(
            "waiting for standard input to end; if it has nothing, add </dev/null", style="dim"
        )
    return read_text("-")
