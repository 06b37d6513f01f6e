"""The `sash` command. Each command imports the engine only when it runs."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from sash.cli import probe
from sash.cli.batch import batch
from sash.cli.chat import chat
from sash.cli.embed import embed
from sash.cli.generate import generate
from sash.cli.models import models, pull
from sash.cli.plan import plan
from sash.cli.serve import serve
from sash.cli.terminal import print_error
from sash.errors import SashError

app = typer.Typer(
    help="Run sliding-window and hybrid local/global language models, exactly and fast.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(chat)
app.command()(embed)
app.command()(serve)
app.command()(batch)
app.command()(models)
app.command()(pull)
app.command()(plan)
app.add_typer(probe.app, name="probe")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sash {version('sash')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Sash does no BLAS, whose threads start with NumPy and spin on the cores that loading needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # or the last collection frees a vocabulary word by word
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a model may write what the locale cannot
    try:
        app()
    except SashError as error:
        print_error(error)
        sys.exit(1)
