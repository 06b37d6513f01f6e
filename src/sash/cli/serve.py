"""`sash serve`."""

import logging
import os
import re
from contextlib import closing
from typing import Annotated

from typer import Argument, BadParameter, Option

from sash.cli import terminal
from sash.cli.flags import Given, with_flags
from sash.cli.sizes import parse_bytes, parse_seconds
from sash.engine.config import EngineConfig
from sash.errors import SashError


def _origin(text: str) -> str:
    """As a browser spells it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin):
        raise BadParameter(f"give one page's scheme and host, as http://localhost:3000, not {text}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


@with_flags("engine", EngineConfig)
def serve(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL [NAME=MODEL]...", help="The first is the default, and loads now."),
    ],
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(envvar="SASH_API_KEY", help="May repeat. Keys share no cached prefixes."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(parser=_origin, metavar="URL", help="A web page that may call it. May repeat."),
    ] = None,
    name: Annotated[
        str | None, Option(help="What clients call the first model. By default MODEL.")
    ] = None,
    memory: Annotated[
        int | None,
        Option(parser=parse_bytes, metavar="BYTES", help="What the models share, as 12GB."),
    ] = None,
    idle_unload: Annotated[
        float | None,
        Option(parser=parse_seconds, metavar="TIME", help="Close a model idle so long, as 5m."),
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
    """Serve models through OpenAI's and Anthropic's APIs."""
    from sash.server import listen

    if replicas and (models[1:] or memory or idle_unload):
        raise SashError("--replicas serves one model, and takes no --memory or --idle-unload")
    keys = api_key or []
    listener = listen.bind(host, port, keys)

    from sash.server.app import make_app
    from sash.server.exchange import Service
    from sash.server.listing import list_models, names_of, on_replicas
    from sash.server.models import Models

    named = [names_of(models[0], name), *map(names_of, models[1:])]
    config = EngineConfig(named[0][1], **engine)
    with listener:
        if replicas:
            listed = [on_replicas(named[0][0], config, replicas, max_queue)]
        else:
            listed, memory = list_models(named, config, memory)
        with terminal.loading_bar():
            served = Models(listed, memory, idle_unload)
        with closing(served):
            service = Service(served, max_queue)
            app = make_app(service, keys, allow_origin or [])
            logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
            logging.getLogger("sash").setLevel(logging.INFO)
            listener.listen()
            terminal.print_lossy(served.loaded()[listed[0]].lossy)
            shown = ", ".join(model.names[0] for model in listed)
            terminal.console.print(f"serving {shown} at {listen.url_of(listener)}/v1")
            listen.serve(app, listener, service)
    if served.is_loading:
        os._exit(0)  # or it would wait for that thread, which may be downloading
