"""`sash generate`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from sash.cli import arguments, terminal
from sash.errors import SashError


def generate(
    model: arguments.Model,
    prompt: Annotated[str, Argument(help="The text to continue.", show_default=False)] = "",
    file: Annotated[
        str | None, Option(help="UTF-8 text that goes before the prompt; - is standard input.")
    ] = None,
    max_tokens: arguments.MaxTokens = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May repeat.")] = None,
    as_json: arguments.AsJson = False,
    temperature: arguments.Temperature = None,
    top_k: arguments.TopK = None,
    top_p: arguments.TopP = None,
    min_p: arguments.MinP = None,
    seed: arguments.Seed = None,
    revision: arguments.Revision = None,
    dtype: arguments.DType = "auto",
    device: arguments.Device = "auto",
    chunk_size: arguments.ChunkSize = None,
    kv_budget: arguments.KvBudget = None,
    quantize: arguments.Quantize = None,
    kv_dtype: arguments.KvDType = None,
    streaming: arguments.Streaming = None,
) -> None:
    """Continue a text."""
    text = ("" if file is None else arguments.read_text(file)) + prompt
    if not text:
        raise SashError("the prompt is empty: give some text, or a --file that has some")

    from sash.engine.llm import LLM

    llm = LLM(
        model,
        revision=revision,
        dtype=dtype,
        device=device,
        chunk_size=chunk_size,
        kv_budget=kv_budget,
        quantize=quantize,
        kv_dtype=kv_dtype,
        streaming=streaming,
        reuse=False,
    )
    with terminal.prefill_bar() as progress:
        stream = llm.stream(
            text,
            max_tokens=max_tokens,
            stop=stop,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
            progress=progress,
        )
        output = stream.finish() if as_json else terminal.print_stream(stream)
    if as_json:
        print(json.dumps(asdict(output)))
    terminal.print_summary(output)
