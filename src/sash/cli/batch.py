"""`sash batch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sash.cli import arguments, terminal
from sash.cli.flags import Given, with_flags
from sash.engine.config import EngineConfig
from sash.errors import SashError


@with_flags("engine", EngineConfig)
def batch(
    model: arguments.Model,
    file: Annotated[str, Argument(help="A request on each line; - is standard input.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="Continued if it exists. For a.jsonl, by default a.results.jsonl.",
        ),
    ] = None,
    *,
    engine: Given,
) -> None:
    """Run a file of requests in OpenAI's batch format."""
    from sash.engine.loading import open_any
    from sash.server.batch import answer, read_lines, with_ids
    from sash.server.batch_results import Results

    if output is None and file == "-":
        raise SashError("requests from standard input need an --output")
    config = EngineConfig(model, **engine)
    lines = read_lines(arguments.read_text(file))
    with terminal.loading_bar():
        loaded = open_any(config)
    lines = with_ids(lines, loaded)
    terminal.print_lossy(loaded.spec.lossy)
    output = output or Path(file).with_suffix(".results.jsonl")
    results, failed = Results(output, [line.id for line in lines]), 0
    if pending := [line for line in lines if line.id not in results]:
        if done := len(lines) - len(pending):
            terminal.console.print(f"{output} already has {done:,} answers", style="dim")
        answers = answer(loaded, pending, model)
        with terminal.counting_bar("requests", done, len(lines)) as show:
            for count, result in enumerate(answers, done + 1):
                results.add(result)
                if error := result["error"]:
                    failed += 1
                    terminal.print_error(SashError(error["message"]))
                show(count)
    results.finish()
    summary = f"{len(lines) - failed:,} of {len(lines):,} requests are answered in {output}"
    if failed:
        raise SashError(f"only {summary}; correct the others, and run it again")
    terminal.console.print(summary)
