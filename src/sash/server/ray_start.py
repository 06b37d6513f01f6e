"""Joins a Ray cluster, or starts a Ray that keeps to this machine."""

import logging
import os
import secrets
from unittest import mock

from sash.errors import SashError
from sash.system.extras import require


def start_ray(address: str | None) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        # Despite its name, this is what keeps every Ray process on loopback, and from asking which
        # interface leads to the internet. It is read on import.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Whoever reaches Ray can run code, and other users of the machine reach loopback.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    require("ray", "--replicas")
    import ray.serve

    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address:
        try:
            ray.init(address, **quiet)
        except (OSError, ValueError) as error:
            raise SashError(f"cannot reach the Ray cluster at RAY_ADDRESS: {error}") from error
        return
    # The dashboard's process starts even when it is off, and no option prevents that. It probes
    # cloud metadata addresses. On a TPU host, counting the chips probes them too.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},
            object_store_memory=256 << 20,
            runtime_env={"worker_process_setup_hook": f"{__name__}.stay_on_loopback"},
            **quiet,
        )


def stay_on_loopback() -> None:
    """Runs in each Ray worker. A replica opens a gRPC port on every interface, with no option."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
