"""Printing: the model's text goes to stdout, and all else to stderr."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.filesize import decimal
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table

from sash.system.progress import watched_by

if TYPE_CHECKING:
    from sash.llm import Stream
    from sash.output import Output

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_RECALLED = 1000  # characters of a message
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_error(error: Exception) -> None:
    console.print(f"error: {_harmless(' '.join(str(error).split()))}", style="red")


def print_note(text: str) -> None:
    console.print(_harmless(text), style="dim")


def print_stream(stream: Stream, pieces: list[str] | None = None) -> Output:
    """Adds the text to `pieces` as it comes, for a caller that is interrupted."""
    pieces = [] if pieces is None else pieces
    on_terminal = sys.stdout.isatty()
    thinking = False

    def think(text: str) -> None:
        nonlocal thinking
        thinking = True
        console.print(_harmless(text), end="", style="dim italic")

    stream.on_reasoning = think
    try:
        with stream:
            for piece in stream:
                if thinking:
                    console.print("\n")
                pieces.append(piece)
                thinking = False
                print(_harmless(piece) if on_terminal else piece, end="", flush=True)
            return stream.finish()
    finally:
        if thinking:
            console.print()
        if pieces:
            print(flush=True)


def print_turns(turns: Sequence[tuple[str, str]]) -> None:
    """Of an earlier conversation, with long messages cut short."""

    def brief(text: str) -> str:
        return _harmless(text if len(text) <= _RECALLED else f"{text[:_RECALLED]} [...]")

    for question, answer in turns:
        console.print(f"> {brief(question)}", style="bold")
        console.print(brief(answer))


def print_summary(output: Output) -> None:
    stats, count = output.stats, len(output.tokens)
    read = f"{stats.prompt_tokens:,} prompt tokens"
    if stats.reused_tokens:  # the rate of the few others would say nothing
        read += f" ({stats.reused_tokens:,} reused) in {stats.prefill_seconds:.2f} s"
    else:
        read += f" at {stats.prompt_tokens / stats.prefill_seconds:,.0f} tokens/s"
    written = f"{count:,} new"
    if count > 1:
        written += f" at {(count - 1) / stats.decode_seconds:,.1f} tokens/s"
    if stats.drafted_tokens:
        written += f" ({stats.accepted_tokens:,} of {stats.drafted_tokens:,} drafted accepted)"
    if output.finish_reason == "length":
        written += " (reached the limit)"
    cache = f"cache {decimal(stats.kv_bytes)} (full attention: {decimal(stats.full_kv_bytes)})"
    lossy = f" | not exact: {', '.join(stats.lossy)}" if stats.lossy else ""
    console.print(f"{read} | {written} | {cache} | kernel {stats.kernel}{lossy}", style="dim")


def print_lossy(lossy: Sequence[str]) -> None:
    if lossy:
        console.print(f"not exact: {', '.join(lossy)}")


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]], title: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(heading):
        table.add_column(_harmless(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    out = Console(markup=False, highlight=False, emoji=False)
    if title:
        out.print(_harmless(title), soft_wrap=True)
    out.print(table)


def track(work: Sequence[Any]) -> Iterable[Any]:
    return progress.track(
        work, "Probing", console=console, transient=True, disable=not console.is_terminal
    )


def _log_in_place_of(bar: Progress) -> Callable[[str], None]:
    """Where the bar cannot be drawn, the function prints a line every ten seconds."""
    printed = monotonic()

    def log(line: str) -> None:
        nonlocal printed
        if bar.disable and monotonic() - printed > 10:
            printed = monotonic()
            console.print(line)

    return log


@contextmanager
def counting_bar(noun: str, done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that sets the count."""
    bar = _bar(noun.capitalize(), refresh_per_second=1)
    task, log = bar.add_task("", completed=done, total=total), _log_in_place_of(bar)

    def show(count: int) -> None:
        bar.update(task, completed=count)
        log(f"{count:,} of {total:,} {noun}")

    with bar:
        yield show


@contextmanager
def loading_bar() -> Iterator[None]:
    """Follows the weights."""
    columns = (
        "{task.description} the weights",
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, log = bar.add_task(""), _log_in_place_of(bar)

    def show(stage: str, done: int, total: int) -> None:
        bar.update(task, description=stage, completed=done, total=total + 1)  # so its clock runs on
        bar.start()  # only now, since a download has bars of its own
        log(f"{stage.lower()} the weights: {done / total:.0%}")

    try:
        with watched_by(show):
            yield
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def prefill_bar() -> Iterator[Callable[[int, int], None]]:
    """A bar for images and for prompts of several chunks, which is gone before the first token."""
    bar = _bar("{task.description}", redirect_stdout=False, auto_refresh=False)
    task = bar.add_task("", total=None)

    def update(done: int, total: int, title: str = "Reading the prompt") -> None:
        if 0 < done < total:
            bar.update(task, description=title, completed=done, total=total)
            bar.start()
            bar.refresh()
        elif bar.live.is_started:
            bar.stop()

    try:  # only a vision tower reports meanwhile: its weights, and then its layers
        with watched_by(lambda _, done, total: update(done, total, "Looking at the image")):
            yield update
    finally:
        update(0, 0)


def _bar(title: str, **options: Any) -> Progress:
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    hidden = not console.is_terminal
    return Progress(title, *columns, console=console, transient=True, disable=hidden, **options)


def _harmless(text: str) -> str:
    """Spells out control characters, with which a document could drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)
