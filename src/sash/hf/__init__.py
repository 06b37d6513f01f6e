"""`sash.hf.enable`: Sash's kernel and cache inside a transformers model."""

from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sash.errors import SashError
from sash.hf.attention import attend
from sash.hf.cache import adopt_cache
from sash.hf.masks import make_bounds

NAME = "sash"

ModelT = TypeVar("ModelT", bound=nn.Module)

# Without the second, transformers would make no mask, and padding would be lost.
AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_bounds)


def enable(model: ModelT, *, cache: bool = True) -> ModelT:
    """Makes this model, and no other, use Sash's attention. Returns it.

    `model.set_attn_implementation("sdpa")` undoes it.

    Args:
        cache: whether to put rolling caches in place of transformers' default ones.
    """
    parts: list[Any] = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not parts:
        raise SashError(f"{type(model).__name__} is not a transformers model")
    for part in parts:
        if not part._can_set_attn_implementation():
            raise SashError(
                f"{type(part).__name__} has attention code of its own, outside transformers' "
                "attention interface, so Sash cannot take its place"
            )
    parts[0].set_attn_implementation(NAME)
    # A model may make its cache inside forward, so it is first seen on its way into a layer.
    for module in model.modules():
        if hasattr(module, "layer_idx") and hasattr(module, "config"):
            hooks = module._forward_pre_hooks
            for key in [key for key, hook in hooks.items() if hook is adopt_cache]:
                del hooks[key]
            if cache:
                module.register_forward_pre_hook(adopt_cache, with_kwargs=True)
    return model
