"""`sash generate`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from sash.cli import arguments, terminal
from sash.cli.flags import Given, with_flags
from sash.engine.config import EngineConfig
from sash.engine.params import SamplingParams
from sash.errors import SashError


@with_flags("engine", EngineConfig, without=["chat_template", "reuse"])
@with_flags("sampling", SamplingParams)
def generate(
    model: arguments.Model,
    prompt: Annotated[str, Argument(help="The text to continue.", show_default=False)] = "",
    file: Annotated[
        list[str] | None, Option(help="UTF-8 text that goes before the prompt. May repeat.")
    ] = None,
    suffix: Annotated[
        str | None, Option(help="Fill in the code between the prompt and this.")
    ] = None,
    as_json: arguments.AsJson = False,
    *,
    sampling: Given,
    engine: Given,
) -> None:
    """Continue a text."""
    text = "".join(
        [*map(arguments.read_text, file or ()), arguments.piped_text(file or ()), prompt]
    )
    if not text and suffix is None:
        raise SashError("the prompt is empty: give some text, or a --file that has some")

    from sash.llm import LLM

    with terminal.loading_bar():
        llm = LLM(model, **engine, reuse="cache_dir" in engine)
    with terminal.prefill_bar() as progress:
        stream = llm.stream(text, progress=progress, suffix=suffix, **sampling)
        output = stream.finish() if as_json else terminal.print_stream(stream)
    if as_json:
        print(json.dumps(asdict(output)))
    terminal.print_summary(output)
    ended_at_once = output.finish_reason == "stop" and not output.text.strip()
    if ended_at_once and suffix is None and llm.tokenizer and llm.tokenizer.templates:
        terminal.console.print(
            "The model ended at once. It was tuned for conversations, so to have it answer, "
            'try: sash chat MODEL "your question"'
        )
