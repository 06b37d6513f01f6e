"""`sash probe`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from sash.cli import arguments, terminal
from sash.cli.flags import Given, with_flags
from sash.cli.sizes import parse_count
from sash.engine.config import EngineConfig

if TYPE_CHECKING:
    from sash.llm import LLM

app = Typer(help="Measure what a model really remembers.", no_args_is_help=True)

Context = Annotated[
    int | None,
    Option(parser=parse_count, metavar="TOKENS", help="By default 2k, or what there is."),
]
Text = Annotated[list[str] | None, Option(help="UTF-8 text to use; - is standard input.")]
Trials = Annotated[int, Option(min=1, help="For each point.")]
_engine_flags = with_flags(
    "engine", EngineConfig, without=["chat_template", "reuse", "speculate", "draft"]
)


@app.command()
@_engine_flags
def reach(
    model: arguments.Model,
    file: Text = None,
    context: Annotated[
        int | None,
        Option(
            parser=parse_count,
            metavar="TOKENS",
            help="By default twice the receptive field, or 2k; at most the model's positions.",
        ),
    ] = None,
    trials: Trials = 3,
    seed: int = 0,
    as_json: arguments.AsJson = False,
    plot: arguments.Plot = None,
    *,
    engine: Given,
) -> None:
    """How far the last output moves when one earlier token is changed."""
    text = "".join(map(arguments.read_text, file)) if file else None
    from sash.analysis import probes
    from sash.llm import LLM

    with terminal.loading_bar():
        llm = LLM(model, **engine)
    result = probes.reach(llm, text, context, trials, seed, terminal.track)
    field = result.receptive_field or result.context
    if result.receptive_field and field >= result.context:
        advice = f"the receptive field is {field:,}; to see its edge, give a longer --context"
        terminal.console.print(advice, style="dim")
    rows = [
        [f"{distance:,}", f"{change:.3g}", "" if distance < field else "past the receptive field"]
        for distance, change in zip(result.distances, result.changes, strict=True)
    ]
    _report("reach", model, llm, result, ["Tokens back", "Change", ""], rows, as_json, plot)


@app.command()
@_engine_flags
def needle(
    model: arguments.Model,
    file: Text = None,
    context: Context = None,
    steps: Annotated[int, Option(min=2, max=20, help="Depths, and lengths that halve.")] = 5,
    trials: Trials = 3,
    seed: int = 0,
    as_json: arguments.AsJson = False,
    plot: arguments.Plot = None,
    *,
    engine: Given,
) -> None:
    """Whether it finds a pass key, by the text's length and the key's depth."""
    text = "".join(map(arguments.read_text, file)) if file else None
    from sash.analysis import probes
    from sash.llm import LLM

    with terminal.loading_bar():
        llm = LLM(model, **engine)
    result = probes.needle(llm, text, context, steps, trials, seed, terminal.track)
    heading = ["Depth", *(f"{length:,}" for length in result.lengths)]
    rows = [
        [f"{depth:.0%}", *(f"{round(share * trials)}/{trials}" for share in shares)]
        for depth, shares in zip(result.depths, result.found, strict=True)
    ]
    _report("needle", model, llm, result, heading, rows, as_json, plot)


@app.command()
@_engine_flags
def perplexity(
    model: arguments.Model,
    file: Annotated[list[str], Option(help="UTF-8 text to score; - is standard input.")],
    context: Context = None,
    passages: Annotated[int, Option(min=1, help="The most passages to average over.")] = 8,
    as_json: arguments.AsJson = False,
    plot: arguments.Plot = None,
    *,
    engine: Given,
) -> None:
    """Perplexity by position, on your text."""
    text = "".join(map(arguments.read_text, file))
    from sash.analysis import probes
    from sash.llm import LLM

    with terminal.loading_bar():
        llm = LLM(model, **engine)
    result = probes.perplexity(llm, text, context, passages, terminal.track)
    used = f"{result.passages} x {result.context:,} of the text's {result.text_tokens:,} tokens"
    terminal.console.print(f"scored {used}", style="dim")
    rows = [
        [f"{start:,}", f"{value:.1f}"]
        for start, value in zip(result.starts, result.perplexities, strict=True)
    ]
    _report("perplexity", model, llm, result, ["From position", "Perplexity"], rows, as_json, plot)


def _report(
    probe: str,
    model: str,
    llm: "LLM",
    result: Any,
    heading: list[str],
    rows: list[list[str]],
    as_json: bool,
    plot: Path | None,
) -> None:
    lossy, title = llm.spec.lossy, model
    if lossy:
        title += f"\nno longer the same model: {', '.join(lossy)}"
    if as_json:
        print(json.dumps({"probe": probe, "model": model, "lossy": lossy, **asdict(result)}))
    else:
        terminal.print_table(heading, rows, title)
    if plot:
        from sash.analysis import plots

        getattr(plots, f"plot_{probe}")(result, plot, title)
