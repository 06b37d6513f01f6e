"""The backend on Ray Serve. HTTP stays in this process, and each replica drives an engine."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from typing import Any

from sash.engine.config import EngineConfig
from sash.engine.loading import open_any
from sash.engine.request import EngineStats, Update
from sash.errors import SashError
from sash.server.driver import CHUNK_SIZES, AsyncDriver
from sash.server.errors import ApiError
from sash.server.job import Job
from sash.server.ray_start import start_ray
from sash.system.machine import free_memory

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_ANSWER_SECONDS = 30


class Replica:
    def __init__(self, config: EngineConfig) -> None:
        # Told on request, since Ray would answer an error here by starting the replica again.
        self._refusal = ""
        try:
            self._backend = AsyncDriver(open_any(config, CHUNK_SIZES))
        except SashError as error:
            self._refusal = str(error)

    async def refusal(self) -> str:
        return self._refusal

    async def run(self, job: Job) -> AsyncGenerator[list[Update] | Exception, None]:
        """Errors are yielded, or Ray would log them, and with them a client's text."""
        try:
            if self._refusal:
                raise ApiError(503, f"a replica could not start: {self._refusal}")
            async with aclosing(self._backend.run(job)) as steps:
                async for updates in steps:
                    yield updates
        except (SashError, ApiError) as error:
            yield type(error)(*error.args)

    async def stats(self) -> tuple[str, EngineStats]:
        from ray import serve

        return serve.get_replica_context().replica_id.unique_id, self._backend.engine.stats()

    async def check_health(self) -> None:
        if not self._refusal and not await self._backend.healthy():
            raise RuntimeError("the engine's thread has ended")


class RayBackend:
    def __init__(self, handle: Any, name: str) -> None:
        self._handle, self._name = handle, name
        self.at_start: list[EngineStats] = [
            stats for _, stats in handle.broadcast("stats").results()
        ]

    async def run(self, job: Job) -> AsyncGenerator[list[Update], None]:
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        handle = self._handle.options(method_name="run", stream=True, session_id=job.affinity)
        steps = handle.remote(job)
        try:
            async for news in steps:
                if isinstance(news, Exception):
                    raise news
                yield news
        except (RayError, RayServeException) as error:
            raise ApiError(503, "the replica that had this request is gone; try again") from error
        finally:
            steps.cancel()

    async def stats(self) -> dict[str, EngineStats]:
        call = self._handle.broadcast("stats")
        answers = await call.results_async(timeout_s=_ANSWER_SECONDS, return_exceptions=True)
        return dict(answer for answer in answers if isinstance(answer, tuple))

    async def healthy(self) -> bool:
        from ray import serve

        application = (await asyncio.to_thread(serve.status)).applications.get(self._name)
        deployments = application.deployments.values() if application else ()
        return any(deployment.replica_states.get("RUNNING") for deployment in deployments)


@contextmanager
def replicated(
    config: EngineConfig, count: int, max_queue: int, caches: bool = True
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
        resources = _share_of_cluster(ray.nodes(), count, config.device)
        if local and caches and config.kv_budget is None and not resources["num_gpus"]:
            # Each would otherwise count on the same half of the memory.
            config = replace(config, kv_budget=free_memory() // (2 * count + 2))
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
        config = replace(config, threads=config.threads or max(1, int(resources["num_cpus"])))
        handle = serve.run(deployment.bind(config), name=name, route_prefix=None)
        for refusal in handle.broadcast("refusal").results():
            if refusal:
                raise SashError(refusal)
        yield RayBackend(handle, name)


def _share_of_cluster(nodes: list[dict[str, Any]], count: int, device: str) -> dict[str, float]:
    """The most processors, and up to one GPU, that each of `count` replicas can have."""
    if ":" in device:
        raise SashError("Ray gives each replica its GPU, so the device must be auto, cpu or cuda")
    machines = [node["Resources"] for node in nodes if node["Alive"]]
    with_gpu = [node for node in machines if node.get("GPU")] if device != "cpu" else []
    if device == "cuda" and not with_gpu:
        raise SashError("the Ray cluster has no GPU")
    machines = with_gpu or [node for node in machines if node.get("CPU")]
    if not machines:
        raise SashError("the Ray cluster has no node with processors")
    if not with_gpu:
        each = -(-count // len(machines))
        return {"num_cpus": _rounded(min(node["CPU"] for node in machines) / each), "num_gpus": 0}
    if count > (gpus := sum(node["GPU"] for node in with_gpu)):
        raise SashError(f"{count} replicas need a GPU each, and the Ray cluster has {gpus:.0f}")
    return {
        "num_cpus": _rounded(min(node["CPU"] / node["GPU"] for node in with_gpu)),
        "num_gpus": 1,
    }


def _rounded(share: float) -> float:
    """Ray takes whole numbers, and fractions of one."""
    return int(share) or int(share * 1000) / 1000
