"""`sash serve`."""

import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sash.cli import arguments, terminal


def serve(
    model: arguments.Model,
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(envvar="SASH_API_KEY", help="May repeat. Keys share no cached prefixes."),
    ] = None,
    name: Annotated[
        str | None, Option(help="What clients call the model. By default MODEL.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=1, help="The most sequences, running or waiting. More get a 429.")
    ] = 256,
    replicas: Annotated[
        int | None, Option(min=1, help="Engines on Ray Serve: a local Ray, or RAY_ADDRESS.")
    ] = None,
    revision: arguments.Revision = None,
    chat_template: arguments.ChatTemplate = None,
    dtype: arguments.DType = "auto",
    device: arguments.Device = "auto",
    chunk_size: arguments.ChunkSize = None,
    kv_budget: arguments.KvBudget = None,
    quantize: arguments.Quantize = None,
    kv_dtype: arguments.KvDType = None,
    streaming: arguments.Streaming = None,
) -> None:
    """Serve a model through OpenAI's API."""
    from sash.server import listen

    keys = api_key or []
    listener = listen.bind(host, port, keys)

    from sash.server.app import make_app
    from sash.server.backend import Backend
    from sash.server.exchange import Service
    from sash.server.local import load_backend
    from sash.server.replicas import replicated

    options: dict[str, Any] = {
        "revision": revision,
        "chat_template": chat_template,
        "dtype": dtype,
        "device": device,
        "chunk_size": chunk_size,
        "kv_budget": kv_budget,
        "quantize": quantize,
        "kv_dtype": kv_dtype,
        "streaming": streaming,
    }
    with listener, ExitStack() as stack:
        backend: Backend
        if replicas is None:
            backend = stack.enter_context(closing(load_backend(model, options)))
        else:
            where = _absolute(model)
            options["chat_template"] = chat_template and _absolute(chat_template)
            backend = stack.enter_context(replicated(where, options, replicas, max_queue))
        app = make_app(Service(backend, name or model, max_queue), keys)
        listener.listen()
        terminal.console.print(f"serving {name or model} at {listen.url_of(listener)}/v1")
        listen.serve(app, listener)


def _absolute(name: str) -> str:
    """If it is a path, since a replica has another working folder."""
    path = Path(name).expanduser()
    return str(path.resolve()) if os.path.exists(path) else name  # noqa: PTH110 (takes any text)
