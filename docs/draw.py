"""Draws the manual's diagrams from Sash's own rules, and its charts from benchmarks.md's tables."""

import re
from pathlib import Path

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import sash
from sash.topology import KeyShape, Topology

DOCS = Path(__file__).parent
PALE, LIGHT, DARK, WARM = "#f1f1f1", "#a9cbe8", "#1f5f9e", "#e8923a"


def figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def band() -> Figure:
    patterns = {
        "Full": sash.Window.of(None),
        "Window(6)": sash.Window(6),
        "Window(4, ahead=3)": sash.Window(4, ahead=3),
        "Window(4, dilation=3)": sash.Window(4, dilation=3),
        "Window(6, first=2)": sash.Window(6, first=2),
        "Longformer(..., [0, 14])": sash.Longformer(sash.Window(3, ahead=2), [0, 14]),
        "Strided(4)": sash.Strided(4),
        "Fixed(6)": sash.Fixed(6),
        "Chunked(8)": sash.Chunked(8),
    }
    fig = figure(9, 4.1)
    cells = fig.subplots(2, 5).flatten()
    for axes, (name, pattern) in zip(cells, patterns.items(), strict=False):
        axes.pcolormesh(pattern.mask(24), cmap=ListedColormap([PALE, DARK]), edgecolors="w", lw=0.1)
        axes.set(xticks=[], yticks=[], aspect=1, ylim=(24, 0), frame_on=False)
        axes.set_title(name, fontsize=9)
    cells[0].set(xlabel="keys", ylabel="queries")
    cells[-1].axis("off")
    return fig


def ring() -> Figure:
    window, slots, lengths = sash.Window(6), 8, (5, 8, 11, 21)
    fig = figure(6.5, 2.6)
    axes = fig.subplots()
    for row, length in enumerate(lengths):
        held = {position % slots: position for position in range(length)}
        for slot in range(slots):
            position = held.get(slot)
            seen = position in window.visible(length - 1)
            colour = WARM if position == length - 1 else LIGHT if seen else PALE
            axes.barh(row, 0.94, 0.85, slot - 0.47, color=colour)
            axes.text(
                slot, row, "" if position is None else str(position), ha="center", va="center"
            )
    axes.set_yticks(range(len(lengths)), [f"after {length} tokens" for length in lengths])
    axes.set(xticks=range(slots), xlabel="slot", ylim=(len(lengths) - 0.5, -0.5), frame_on=False)
    axes.tick_params(length=0)
    return fig


def cone() -> Figure:
    fig, length = figure(9, 3.8), 48
    for axes, layout in zip(fig.subplots(2), ("LLLLLL", "LLGLLL"), strict=True):
        full = KeyShape(sash.Window.of(None), 1, 1)
        topology = Topology((full,) * len(layout), tuple(range(len(layout)))).with_layout(6, layout)
        work = torch.zeros(len(layout), length)
        for layer, rows in enumerate(topology.cone(length, length - 1)):
            work[layer, rows.writes :], work[layer, rows.queries :] = 1, 2
        colours = ListedColormap([PALE, LIGHT, DARK])
        axes.pcolormesh(work, cmap=colours, edgecolors="w", lw=0.3, vmin=0, vmax=2)
        axes.set_yticks(torch.arange(len(layout)) + 0.5, layout)
        axes.set(xticks=[], ylabel="layers", frame_on=False)
        axes.tick_params(length=0)
    axes.set_xlabel("positions of the prompt")
    return fig


def table(first_cell: str) -> list[list[str]]:
    """The heading and rows of the table in benchmarks.md that starts with `first_cell`."""
    page = (DOCS / "benchmarks.md").read_text()
    heading, _, *rows = re.search(rf"(?s)\| {first_cell} \|.*?\n\n", page)[0].strip().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (heading, *rows)]


def number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def layouts() -> Figure:
    (heading, *rows), fig = table(r"Tokens \| Layout"), figure(9, 2.9)
    for column, axes in enumerate(fig.subplots(1, 3), 2):
        for layout in dict.fromkeys(row[1] for row in rows):
            points = [(number(row[0]), number(row[column])) for row in rows if row[1] == layout]
            axes.plot(*zip(*points, strict=True), marker="o", label=layout)
        axes.set(xscale="log", xlabel="Tokens")
        if column == 2:
            axes.set_yscale("log")
            axes.set_yticks([1000, 3000, 10_000], ["1,000", "3,000", "10,000"])
        else:
            axes.set_ylim(0)
        axes.set_xticks([x for x, _ in points], [f"{x:,.0f}" for x, _ in points])
        axes.minorticks_off()
        axes.set_title(heading[column], fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return fig


def context() -> Figure:
    (heading, *rows), fig = table(r"Tokens \| Engine"), figure(8, 2.9)
    for column, axes in enumerate(fig.subplots(1, 2), 2):
        for engine, colour in zip(
            dict.fromkeys(row[1] for row in rows), (DARK, WARM, "grey"), strict=True
        ):
            points = [(number(row[0]), number(row[column])) for row in rows if row[1] == engine]
            style = {"lw": 3, "ms": 8} if engine == "Sash" else {"ls": "--", "ms": 4}
            axes.plot(*zip(*points, strict=True), marker="o", color=colour, label=engine, **style)
        axes.set(xlabel="Tokens of context", ylim=(0, None))
        axes.set_xticks([x for x, _ in points], [f"{x / 1024:.0f}K" for x, _ in points])
        axes.set_title(heading[column], fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return fig


if __name__ == "__main__":
    for draw in (band, ring, cone, layouts, context):
        draw().savefig(DOCS / "pictures" / f"{draw.__name__}.png")
