"""Servers on loopback for the tests: in a thread, or as the real command."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from sash.server import listen
from sash.server.app import make_app
from sash.server.driver import AsyncDriver
from sash.server.exchange import Service
from sash.server.models import Listed, Loaded, Models

SASH = str(Path(sys.executable).with_name("sash"))


@contextmanager
def serving(llm, **options):
    """Gives a client of a server over that engine."""
    with (
        closing(AsyncDriver(llm.engine)) as driver,
        in_thread(driver, llm.engine.inputs, lossy=llm.spec.lossy, **options) as client,
    ):
        yield client


@contextmanager
def in_thread(backend, inputs, keys=(), max_queue=256, lossy=(), origins=()):
    """Gives a client of it, with the server's state as `service` and `model`."""
    model = Loaded(backend, inputs, lossy, ExitStack())
    service = Service(Models([Listed(["model"], lambda: model)]), max_queue)
    with serving_from(service, keys, origins) as client:
        client.model = model
        yield client


@contextmanager
def serving_from(service, keys=(), origins=()):
    server = listen.Server(make_app(service, keys, origins), service)
    with closing(service.models), listen.bind("127.0.0.1", 0, keys) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=listen.url_of(listener), timeout=60) as client:
                client.service = service
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def as_process(log, *arguments, **environment):
    """Gives the process and its address."""
    command = [SASH, "serve", *map(str, arguments), "--port", "0"]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | environment)
    try:
        until(lambda: process.poll() is not None or "/v1\n" in log.read_text(), seconds=180)
        found = re.search(r"at (http://\S+)/v1", log.read_text())
        assert found, log.read_text()
        yield process, found[1]
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def metric(client, name, **labels):
    """Summed over the samples that have these labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
