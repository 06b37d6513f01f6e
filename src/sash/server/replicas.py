"""The backend on Ray Serve. HTTP stays in this process, and each replica is a local backend."""

import hashlib
import json
import logging
import os
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager
from typing import Any

import torch

from sash.errors import SashError
from sash.kernels.interface import CPU
from sash.kernels.memory import free_bytes
from sash.server.backend import Delta, Job, Load, Unavailable
from sash.server.local import load_backend
from sash.server.ray_start import start_ray

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_START_CHARACTERS, _START_TOKENS = 256, 64
_ANSWER_SECONDS = 30


class Replica:
    def __init__(self, model: str, options: Mapping[str, Any], threads: int) -> None:
        torch.set_num_threads(threads)
        # Told on request, since Ray would answer an error here by starting the replica again.
        self._refusal = ""
        try:
            self._backend = load_backend(model, options)
        except SashError as error:
            self._refusal = str(error)

    async def refusal(self) -> str:
        return self._refusal

    async def run(self, job: Job) -> AsyncGenerator[list[Delta] | Exception, None]:
        """Errors are yielded, or Ray would log them, and with them a client's text."""
        try:
            if self._refusal:
                raise Unavailable(f"a replica could not start: {self._refusal}")
            async with aclosing(self._backend.run(job)) as steps:
                async for deltas in steps:
                    yield deltas
        except (SashError, Unavailable) as error:
            yield type(error)(str(error))

    async def loads(self) -> dict[str, Load]:
        from ray import serve

        (load,) = (await self._backend.loads()).values()
        return {serve.get_replica_context().replica_id.unique_id: load}

    async def check_health(self) -> None:
        if not self._refusal and not self._backend.healthy():
            raise Unavailable("the engine's thread has ended")


class RayBackend:
    def __init__(self, handle: Any, name: str) -> None:
        self._handle, self._name = handle, name

    async def run(self, job: Job) -> AsyncGenerator[list[Delta], None]:
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        handle = self._handle.options(method_name="run", stream=True, session_id=affinity(job))
        steps = handle.remote(job)
        try:
            async for news in steps:
                if isinstance(news, Exception):
                    raise news
                yield news
        except (RayError, RayServeException) as error:
            raise Unavailable("the replica that had this request is gone; try again") from error
        finally:
            steps.cancel()

    async def loads(self) -> dict[str, Load]:
        call = self._handle.broadcast("loads")
        answers = await call.results_async(timeout_s=_ANSWER_SECONDS, return_exceptions=True)
        return {
            name: load for own in answers if isinstance(own, dict) for name, load in own.items()
        }

    def healthy(self) -> bool:
        from ray import serve

        application = serve.status().applications.get(self._name)
        deployments = application.deployments.values() if application else ()
        return any(deployment.replica_states.get("RUNNING") for deployment in deployments)


def affinity(job: Job) -> str:
    """What stays the same from turn to turn, and among questions on one document."""
    if job.prompts:
        first = job.prompts[0]
        start: object = first[: _START_CHARACTERS if isinstance(first, str) else _START_TOKENS]
    else:
        roles = [message["role"] for message in job.messages]
        opening = job.messages[: roles.index("user") + 1 if "user" in roles else 1]
        start = [str(message.get("content"))[:_START_CHARACTERS] for message in opening]
    return hashlib.sha256(json.dumps([job.salt, start]).encode()).hexdigest()


@contextmanager
def replicated(
    model: str, options: Mapping[str, Any], count: int, max_queue: int
) -> Iterator[RayBackend]:
    """On the cluster at RAY_ADDRESS, or else on a Ray of its own."""
    address = os.environ.get("RAY_ADDRESS", "")
    local = address in ("", "local")
    start_ray(None if local else address)
    import ray
    from ray import serve

    name = f"sash-{secrets.token_hex(4)}"  # a cluster may serve several
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        resources = _share_of_cluster(ray.nodes(), count, options["device"])
        if local and options["kv_budget"] is None and not resources["num_gpus"]:
            # Each would otherwise count on the same half of the memory.
            options = {**options, "kv_budget": free_bytes(CPU) // (2 * count + 2)}
        deployment = serve.deployment(
            num_replicas=count,
            max_ongoing_requests=max_queue + 1,  # one for metrics
            ray_actor_options=resources,
            request_router_config={"request_router_class": _ROUTER},
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )(Replica)
        logging.getLogger("ray.serve").disabled = True  # here, it tells only of routing
        # On a cluster that serves already, this changes nothing.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        if not local:
            stack.callback(serve.delete, name)
        threads = max(1, int(resources["num_cpus"]))
        handle = serve.run(deployment.bind(model, options, threads), name=name, route_prefix=None)
        for refusal in handle.broadcast("refusal").results():
            if refusal:
                raise SashError(refusal)
        yield RayBackend(handle, name)


def _share_of_cluster(nodes: list[dict[str, Any]], count: int, device: str) -> dict[str, float]:
    """The most processors, and up to one GPU, that each of `count` replicas can have."""
    if ":" in device:
        raise SashError("Ray gives each replica its GPU, so the device must be auto, cpu or cuda")
    machines = [node["Resources"] for node in nodes if node["Alive"]]
    with_gpu = [own for own in machines if own.get("GPU")] if device != "cpu" else []
    if device == "cuda" and not with_gpu:
        raise SashError("the Ray cluster has no GPU")
    machines = with_gpu or [own for own in machines if own.get("CPU")]
    if not machines:
        raise SashError("the Ray cluster has no node with processors")
    if not with_gpu:
        each = -(-count // len(machines))
        return {"num_cpus": _rounded(min(own["CPU"] for own in machines) / each), "num_gpus": 0}
    if count > (gpus := sum(own["GPU"] for own in with_gpu)):
        raise SashError(f"{count} replicas need a GPU each, and the Ray cluster has {gpus:.0f}")
    return {"num_cpus": _rounded(min(own["CPU"] / own["GPU"] for own in with_gpu)), "num_gpus": 1}


def _rounded(share: float) -> float:
    """Ray takes whole numbers, and fractions of one."""
    return int(share) or int(share * 1000) / 1000
