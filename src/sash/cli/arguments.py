"""The arguments that the commands share."""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sash.cli.sizes import parse_bytes, parse_count
from sash.errors import SashError
from sash.window import Window

_SAMPLING = "Sampling (defaults come from the model)"
_ENGINE = "Engine"
_LOSSY = "Options that change the results"

Model = Annotated[str, Argument(help="A folder or a Hugging Face hub name.")]
Revision = Annotated[
    str | None,
    Option(help="A branch, tag or commit on the hub. main brings a cached model up to date."),
]
ChatTemplate = Annotated[
    str | None, Option(help="A Jinja file, or the name of one of the model's own templates.")
]
MaxTokens = Annotated[
    int | None, Option(help="The most new tokens. By default 1024, or as many as fit.")
]
Temperature = Annotated[float | None, Option(help="0 is greedy.", rich_help_panel=_SAMPLING)]
TopK = Annotated[int | None, Option(help="Keep the k likeliest tokens.", rich_help_panel=_SAMPLING)]
TopP = Annotated[
    float | None,
    Option(help="Keep the likeliest tokens up to this mass.", rich_help_panel=_SAMPLING),
]
MinP = Annotated[
    float | None,
    Option(
        help="Keep tokens at least this share as likely as the best.", rich_help_panel=_SAMPLING
    ),
]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.", rich_help_panel=_SAMPLING)]
DType = Annotated[str, Option(help="auto, float32, bfloat16 or float16.", rich_help_panel=_ENGINE)]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=_ENGINE)]
ChunkSize = Annotated[
    int | None, Option(help="Prompt tokens read at once.", rich_help_panel=_ENGINE)
]
KvBudget = Annotated[
    int | None,
    Option(
        parser=lambda text: int(text) if text.isdecimal() else parse_bytes(text),
        metavar="BYTES",
        help="The most cache, as 8GB. By default half of free memory.",
        rich_help_panel=_ENGINE,
    ),
]


def _streaming_window(text: str) -> Window:
    if not (found := re.fullmatch(r"([0-9]+)\+([0-9]+)", text)) or not int(found[2]):
        raise BadParameter(
            f"give the first tokens and the window to keep, as in 4+1020, not {text}"
        )
    return Window(int(found[2]), first=int(found[1]))


WindowSize = Annotated[
    int | None,
    Option(
        parser=parse_count, metavar="TOKENS", help="Of the local layers.", rich_help_panel=_LOSSY
    ),
]
Pattern = Annotated[
    str | None,
    Option(help="Local and global layers, as LLLLLG. It repeats.", rich_help_panel=_LOSSY),
]
Quantize = Annotated[str | None, Option(help="int8 or int4 weights.", rich_help_panel=_LOSSY)]
KvDType = Annotated[str | None, Option(help="int8 keys and values.", rich_help_panel=_LOSSY)]
Streaming = Annotated[
    Window | None,
    Option(
        parser=_streaming_window,
        metavar="FIRST+WINDOW",
        help="Run without end, keeping only these tokens, as in 4+1020.",
        rich_help_panel=_LOSSY,
    ),
]


def _plot_path(text: str) -> Path:
    """Checked before the work, which may be long."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("the name must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise BadParameter(f"there is no folder {path.parent}")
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
