"""`sash chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from sash.cli import arguments, terminal
from sash.errors import SashError


def chat(
    model: arguments.Model,
    file: Annotated[
        str | None, Option(help="UTF-8 text that goes before your first message.")
    ] = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    max_tokens: arguments.MaxTokens = None,
    temperature: arguments.Temperature = None,
    top_k: arguments.TopK = None,
    top_p: arguments.TopP = None,
    min_p: arguments.MinP = None,
    seed: arguments.Seed = None,
    dtype: arguments.DType = "auto",
    device: arguments.Device = "auto",
    chunk_size: arguments.ChunkSize = None,
    kv_budget: arguments.KvBudget = None,
) -> None:
    """Talk with a model, one line a message. Ctrl-C takes back a turn, and Ctrl-D leaves."""
    if file == "-":
        raise SashError("chat reads your messages from standard input, so --file needs a path")
    document = "" if file is None else arguments.read_text(file).rstrip("\n") + "\n\n"

    from sash.engine.llm import LLM

    llm = LLM(model, dtype=dtype, device=device, chunk_size=chunk_size, kv_budget=kv_budget)
    if llm.tokenizer is None or not llm.tokenizer.has_chat_template:
        raise SashError(f"{model} has no chat template; `sash generate` continues plain text")
    history = [] if system is None else [{"role": "system", "content": system}]
    for line in _lines():
        turn = [*history, {"role": "user", "content": document + line}]
        try:
            with terminal.prefill_bar() as progress:
                stream = llm.stream_chat(
                    turn,
                    max_tokens=max_tokens,
                    temperature=temperature,
                    top_k=top_k,
                    top_p=top_p,
                    min_p=min_p,
                    seed=seed,
                    progress=progress,
                )
                output = terminal.print_stream(stream)
        except (KeyboardInterrupt, SashError) as error:
            # At a terminal the conversation goes on without this turn; a script must not.
            if not sys.stdin.isatty():
                raise
            terminal.print_error(
                error if isinstance(error, SashError) else SashError("interrupted")
            )
            continue
        history, document = [*turn, {"role": "assistant", "content": output.text}], ""
        terminal.print_summary(output)


def _lines() -> Iterator[str]:
    with open(
        sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False
    ) as lines:
        while True:
            if lines.isatty():
                terminal.console.print("> ", end="", style="bold")
            if not (line := lines.readline()):
                return
            if line.strip():
                yield line.removesuffix("\n")
