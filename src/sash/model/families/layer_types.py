"""Which layers are local: as `layer_types` lists them, or else by the family's rule."""

from collections.abc import Callable, Sequence

from sash.checkpoint.interface import GLOBAL, LOCAL
from sash.errors import SashError, shown
from sash.model.config_keys import Config
from sash.window import Window


def listed_or(config: Config, is_local: Callable[[int], bool]) -> list[str]:
    count, listed = config.num_hidden_layers, config.layer_types
    if listed is None:
        return [LOCAL if is_local(index) else GLOBAL for index in range(count)]
    kinds = [GLOBAL if kind == "attention" else kind for kind in listed]  # its older name
    if len(kinds) != count or any(kind not in (LOCAL, GLOBAL) for kind in kinds):
        raise SashError(
            f"layer_types must be {LOCAL} or {GLOBAL} for each of {count} layers "
            f"(num_hidden_layers), not {shown(listed)}"
        )
    return kinds


def periodic(config: Config, period: int | None = None) -> list[str]:
    """The last layer of each period is global. None takes it from `sliding_window_pattern`."""
    return listed_or(config, lambda i: (i + 1) % (period or config.sliding_window_pattern) != 0)


def all_local(config: Config) -> list[str]:
    """For a family that applies its sliding window, if any, to every layer."""
    return [LOCAL] * config.num_hidden_layers


def dense_layers(config: Config, leading: int) -> list[bool]:
    """Which have no experts: as `mlp_layer_types` lists them, or else the `leading` ones."""
    count, listed = config.num_hidden_layers, config.mlp_layer_types
    if listed is None:
        return [index < leading for index in range(count)]
    if len(listed) != count or any(kind not in ("dense", "sparse") for kind in listed):
        raise SashError(
            f"mlp_layer_types must be dense or sparse for each of {count} layers, "
            f"not {shown(listed)}"
        )
    return [kind == "dense" for kind in listed]


def windows(config: Config, kinds: Sequence[str]) -> list[Window]:
    local = Window.of(config.sliding_window)
    return [local if kind == LOCAL else Window.of(None) for kind in kinds]
