"""What a family declares."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from sash.model.config_keys import Config
from sash.model.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    spec: Callable[[Config], ModelSpec]
    defaults: Mapping[str, object]  # of every key that `spec` reads, as transformers has them
    aliases: Mapping[str, str] = field(default_factory=dict)  # see Config
    handles: Collection[str] = ()  # config keys and quantisations that are otherwise refused
    implements: Collection[str] = ()  # remote code that `auto_map` may name, since it is not needed

    def read(self, stored: Mapping[str, Any]) -> ModelSpec:
        return self.spec(Config(stored, self.defaults, self.aliases))
