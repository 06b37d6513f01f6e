"""The figures for `--plot`. They are saved to files, and need no display."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, StrMethodFormatter

from sash.analysis.plan import Design
from sash.errors import SashError

if TYPE_CHECKING:
    from sash.analysis.probes import Needle, Perplexity, Reach

_THOUSANDS = StrMethodFormatter("{x:,.0f}")


@contextmanager
def _axes(path: Path, title: str, x_label: str, y_label: str) -> Iterator[Axes]:
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False, fontsize=10)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    try:
        figure.savefig(path)
    except OSError as error:
        raise SashError(f"cannot write {path}: {error.strerror}") from error


def plot_plan(designs: Sequence[Design], context: int, path: Path, title: str) -> None:
    lengths = sorted({max(1, context * step // 200) for step in range(201)})
    with _axes(path, title, "Context, tokens", "Live keys and values") as axes:
        lines = [axes.plot(lengths, list(map(design.kv_bytes, lengths)))[0] for design in designs]
        for label in axes.legend(
            lines, [design.name for design in designs], frameon=False
        ).get_texts():
            label.set_parse_math(False)
        axes.set(xlim=(0, context), ylim=(0, None))
        axes.xaxis.set_major_formatter(_THOUSANDS)
        axes.yaxis.set_major_formatter(EngFormatter("B"))


def plot_reach(result: Reach, path: Path, title: str) -> None:
    x_label, y_label = "Tokens back from the last", "Change in the next token's distribution"
    with _axes(path, title, x_label, y_label) as axes:
        axes.plot(result.distances, result.changes, marker=".")
        for window in result.windows:
            axes.axvline(window - 0.5, color="grey", linestyle=":", label=f"Window of {window:,}")
        if (field := result.receptive_field) and field <= result.context:
            axes.axvline(field - 0.5, color="C3", label=f"Receptive field of {field:,}")
        else:
            limit = f"{field:,}" if field else "the whole context"
            axes.axvline(result.context - 0.5, color="C3", label=f"Receptive field: {limit}")
        # Logarithmic, but with a place for exact zeros.
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set_yscale(
            "symlog", linthresh=min((change for change in result.changes if change), default=1)
        )
        axes.set(xlim=(0, 1.2 * result.context), ylim=(0, 1.5))
        axes.xaxis.set_major_formatter(_THOUSANDS)
        axes.legend(frameon=False)


def plot_needle(result: Needle, path: Path, title: str) -> None:
    with _axes(path, title, "Length, tokens", "Depth of the key in the text") as axes:
        axes.imshow(result.found, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(result.lengths)), [f"{length:,}" for length in result.lengths])
        axes.set_yticks(range(len(result.depths)), [f"{depth:.0%}" for depth in result.depths])
        for y, row in enumerate(result.found):
            for x, share in enumerate(row):
                count, colour = round(share * result.trials), "white" if share > 0.5 else "black"
                axes.text(x, y, f"{count}/{result.trials}", ha="center", va="center", color=colour)


def plot_perplexity(result: Perplexity, path: Path, title: str) -> None:
    with _axes(path, title, "Position", "Perplexity") as axes:
        axes.stairs(
            result.perplexities, [*result.starts, result.context], baseline=None, linewidth=2
        )
        axes.set(xlim=(0, result.context), ylim=(0, None))
        axes.xaxis.set_major_formatter(_THOUSANDS)
