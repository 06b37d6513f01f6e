"""A transformers cache layer backed by a ring.

transformers attends to whatever `update` returns, normally all cached keys. After the first call,
this layer returns only the new keys, as `NewKeys`, through which Sash's attention finds the ring.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from sash.cache.ring import Ring
from sash.errors import SashError
from sash.kernels.bands import Band
from sash.kernels.checks import check_no_gradients
from sash.kernels.merge import merge
from sash.kernels.paging import PAGE_SIZE, pages_of
from sash.kernels.program import Scoring
from sash.window import Window

USE_DEFAULT_CACHE = "call sash.hf.enable(model, cache=False)"
_SPARE_PAGES = 2  # so that decoding never resizes a full ring


def adopt_cache(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that replaces the empty layers of a `DynamicCache` with rings."""
    attention: Any = module
    # Keep the default layers when gradients are on, because a ring is not differentiable.
    if attention.config._attn_implementation != "sash" or torch.is_grad_enabled():
        return
    for cache in (*args, *kwargs.values()):
        if type(cache) is DynamicCache and not cache.offloading:
            for index, layer in enumerate(cache.layers):
                default = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
                if default and not layer.is_initialized:
                    cache.layers[index] = RingLayer(getattr(layer, "sliding_window", None))
                    cache.layers[index].record_past = getattr(layer, "record_past", False)


class NewKeys(Tensor):
    """The latest update's keys. Computing with them raises, as it would miss the older keys."""

    layer: "RingLayer"
    new_values: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in ("__get__", "contiguous", "size", "to"):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs or {})
            if not isinstance(result, Tensor) or result is args[0]:
                return result
        raise SashError(
            f"this model computes with its cached keys ({name}) outside Sash's attention; "
            f"{USE_DEFAULT_CACHE}"
        )


class RingLayer(CacheLayerMixin):
    is_croppable = True
    supports_early_init = False

    def __init__(self, sliding_window: int | None) -> None:
        super().__init__()
        self.is_sliding = sliding_window is not None
        self.record_past = False  # keep enough keys to roll back to the last crop
        self._window = Window.of(sliding_window)
        self.reset()

    @property
    def nbytes(self) -> int:
        return self._ring.storage.nbytes

    @property
    def keys(self) -> None:
        """Raises once there are keys: with None, a copy of the cache would silently be empty."""
        if self.is_initialized:
            raise SashError(f"a rolling cache has no plain keys or values; {USE_DEFAULT_CACHE}")

    @keys.setter
    def keys(self, _: None) -> None:
        pass

    values = keys

    def reset(self) -> None:
        self._ring = Ring(self._window)
        self._committed = self._oldest_visible = 0
        self.is_initialized = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.is_initialized = True

    def activate_past_recording(self, **_: object) -> None:
        self.record_past, self._committed = True, self._ring.position

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        if key_states.shape != value_states.shape:
            raise SashError(
                f"this model's cached keys and values differ in shape; {USE_DEFAULT_CACHE}"
            )
        check_no_gradients(key=key_states, value=value_states)
        self.lazy_initialization(key_states, value_states)
        ring, start = self._ring, self._ring.position
        stop = start + key_states.shape[2]
        self._oldest_visible = self._window.live(start).start
        # The first call attends to its own plain keys, so the ring needs only their tail.
        needed_from = self._committed if self.record_past else start or stop
        oldest = self._window.live(min(needed_from, start or stop)).start // PAGE_SIZE * PAGE_SIZE
        needed, capacity = len(pages_of(oldest, stop)), ring.capacity
        if not needed <= capacity <= 2 * (needed + _SPARE_PAGES):
            capacity = needed + _SPARE_PAGES + (0 if self.is_sliding else needed // 8)
        if not start:
            ring.skip_to(oldest)
        # Under autocast, RoPE leaves the keys in a wider dtype than the values.
        keys, values = (
            x[:, :, ring.position - start :].transpose(1, 2).to(value_states.dtype)
            for x in (key_states, value_states)
        )
        ring.fit(keys, capacity)
        if keys.numel():
            ring.write(keys, values)
        if not start:
            return key_states, value_states
        new_keys = key_states.as_subclass(NewKeys)
        new_keys.layer, new_keys.new_values = self, value_states
        return new_keys, value_states

    @property
    def key_count(self) -> int:
        """How many keys the last update would have returned from a default layer."""
        return self._ring.position - self._oldest_visible

    def attend(self, queries: Tensor, bands: Sequence[Band], scoring: Scoring) -> Tensor:
        """`queries` are `[batch, tokens, heads, size]`. Bounds index the last `key_count` keys."""
        ring, (sequences, count, heads, _) = self._ring, queries.shape
        spans = ring.spans(ring.position - count, count, self._oldest_visible)
        rows = ring.kernels.rows(queries.to(ring.storage.dtype))
        parts: list[tuple[Tensor, Tensor]] = []
        for band in bands:
            bounds = (band.bounds + self._oldest_visible).expand(sequences, -1, -1).flatten(0, 1)
            lse = rows.new_empty((sequences * count, heads), dtype=torch.float32)
            batch = ring.kernels.band(spans, bounds, Window(band.width))
            out = ring.kernels.attend(ring.pages, batch, scoring, rows, lse)
            parts.append((out.view(*lse.shape, -1), lse))
            scoring = scoring._replace(sinks=None)
        out, _ = reduce(lambda first, second: merge(*first, *second), parts)
        return out.view(queries.shape).to(rows.dtype)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        live = self._window.live(self._ring.position)
        return len(live) + query_length, live.start

    def get_seq_length(self) -> int:
        return self._ring.position

    def get_max_length(self) -> int:
        return self._window.size if self.is_sliding else -1

    def crop(self, tokens_to_remove: int) -> None:
        """`tokens_to_remove` is 0 or negative: -3 drops the last three tokens."""
        self._ring.rewind(-int(tokens_to_remove))
        self._committed = self._ring.position

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            storage = self._ring.storage
            self._ring.select(torch.arange(len(storage), device=storage.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._ring.storage)).repeat_interleave(repeats))
