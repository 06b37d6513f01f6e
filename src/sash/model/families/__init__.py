"""Each family maps its config and weight names to the spec. This table is keyed by model_type."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from sash.model.families import (
    cohere2,
    exaone4,
    gemma,
    gemma4,
    gpt_neo,
    gpt_oss,
    llama,
    olmo3,
    phi3,
    qwen,
    starcoder2,
)
from sash.model.families.common import Config
from sash.model.spec import ModelSpec


class Family(NamedTuple):
    spec: Callable[[Config], ModelSpec]
    # Patches the content of config.json where transformers would misread it.
    # It may also reject values that would make transformers hang.
    respell: Callable[[dict[str, Any]], None] = lambda _: None
    handles: Collection[str] = ()  # config keys and quantisations that are otherwise refused


_GEMMA4 = ("per_layer_config", "use_bidirectional_attention")

FAMILIES = {
    "cohere2": Family(cohere2.cohere2),
    "exaone4": Family(exaone4.exaone4),
    "gemma2": Family(gemma.gemma2),
    "gemma3": Family(gemma.gemma3),
    "gemma3_text": Family(gemma.gemma3_text),
    "gemma4": Family(gemma4.gemma4, handles=_GEMMA4),
    "gemma4_text": Family(gemma4.gemma4_text, handles=_GEMMA4),
    "gpt_neo": Family(gpt_neo.gpt_neo, gpt_neo.respell),
    "gpt_oss": Family(gpt_oss.gpt_oss, handles=["mxfp4"]),
    "llama": Family(llama.llama),
    "ministral": Family(llama.mistral),
    "mistral": Family(llama.mistral),
    "mixtral": Family(llama.mixtral),
    "olmo3": Family(olmo3.olmo3, olmo3.respell),
    "phi3": Family(phi3.phi3, phi3.respell),
    "qwen2": Family(qwen.qwen2),
    "qwen3": Family(qwen.qwen3),
    "starcoder2": Family(starcoder2.starcoder2),
}
