"""`sash serve`."""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from sash.cli import arguments, terminal
from sash.cli.flags import Given, with_flags
from sash.engine.config import EngineConfig


@with_flags("engine", EngineConfig)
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
    *,
    engine: Given,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    from sash.server import listen

    keys, config = api_key or [], EngineConfig(model, **engine)
    listener = listen.bind(host, port, keys)

    from sash.engine.inputs import InputProcessor
    from sash.engine.loading import open_any, read_inputs
    from sash.server.app import make_app
    from sash.server.driver import CHUNK_SIZES, AsyncDriver
    from sash.server.exchange import Service
    from sash.server.job import Backend
    from sash.server.replicas import replicated

    with listener, ExitStack() as stack:
        backend: Backend
        if replicas is None:
            driver = stack.enter_context(closing(AsyncDriver(open_any(config, CHUNK_SIZES))))
            backend, inputs, lossy = driver, driver.engine.inputs, driver.engine.spec.lossy
        else:
            template = config.chat_template and _absolute(config.chat_template)
            draft = config.draft and _absolute(config.draft)
            config = replace(config, model=_absolute(model), chat_template=template, draft=draft)
            inputs = read_inputs(config)
            caches = isinstance(inputs, InputProcessor)
            backend = ray = stack.enter_context(replicated(config, replicas, max_queue, caches))
            if isinstance(inputs, InputProcessor):
                lengths = (stats.context_length for stats in ray.at_start)
                inputs.max_prompt = min(filter(None, lengths), default=None)
            lossy = ray.at_start[0].lossy
        service = stack.enter_context(
            closing(Service(backend, inputs, name or model, max_queue, lossy))
        )
        app = make_app(service, keys)
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        logging.getLogger("sash").setLevel(logging.INFO)
        listener.listen()
        terminal.print_lossy(lossy)
        terminal.console.print(f"serving {name or model} at {listen.url_of(listener)}/v1")
        listen.serve(app, listener)


def _absolute(name: str) -> str:
    """If it is a path, since a replica has another working folder."""
    path = Path(name).expanduser()
    is_path = any(
        map(os.path.exists, (str(path), str(path).rpartition(":")[0]))
    )  # or folder:Q4_K_M
    # Not resolved: the hub's cache links to files whose names do not lead to their splits.
    return str(path.absolute()) if is_path else name
