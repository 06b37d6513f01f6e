"""Prometheus metrics. No label holds anything that a client wrote."""

from collections.abc import Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from sash.engine.request import EngineStats

_SECONDS = [scale * step for scale in (0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5)]
_GAUGES = {
    "running": ("sash_running_sequences", "Sequences that share the engine's steps"),
    "waiting": ("sash_waiting_sequences", "Sequences that wait for room"),
    "used_bytes": ("sash_cache_used_bytes", "Cache that is running or retained"),
    "cached_bytes": ("sash_cache_retained_bytes", "Cache that later requests may reuse"),
    "budget_bytes": ("sash_cache_budget_bytes", "The most cache"),
}


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "sash_requests", "Requests, by their end", ["outcome"], registry=registry
        )
        self.tokens = Counter(
            "sash_tokens",
            "Prompt, cached, completion, drafted and accepted tokens",
            ["kind"],
            registry=registry,
        )
        self.first_token, self.next_token = (
            Histogram(f"sash_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("time_to_first_token", "From a request to its first token"),
                ("time_between_tokens", "From one token of a request to its next"),
            )
        )
        self._gauges = {
            field: Gauge(name, text, ["model", "replica"], registry=registry)
            for field, (name, text) in _GAUGES.items()
        }

    def exposition(self, replicas: Mapping[tuple[str, str], EngineStats]) -> bytes:
        for field, gauge in self._gauges.items():
            gauge.clear()
            for replica, stats in replicas.items():
                gauge.labels(*replica).set(getattr(stats, field))
        return generate_latest(self._registry)
