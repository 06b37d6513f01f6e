"""`sash.hf.enable`: Sash's kernel and cache inside a transformers model."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sash.errors import SashError
from sash.hf.attention import attend
from sash.hf.cache import adopt_cache
from sash.hf.masks import make_bounds
from sash.hf.packing import pass_positions_on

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
    for module in model.modules():
        # A model may make its cache inside forward, so it is first seen on its way into a layer.
        is_layer = hasattr(module, "layer_idx") and hasattr(module, "config")
        _set_hook(module, adopt_cache, cache and is_layer)
    for part in parts:
        innermost = sum(isinstance(own, PreTrainedModel) for own in part.modules()) == 1
        takes_any_keyword = inspect.getfullargspec(inspect.unwrap(part.forward)).varkw is not None
        _set_hook(part, pass_positions_on, innermost and takes_any_keyword)
    return model


def _set_hook(module: nn.Module, hook: Callable[..., Any], wanted: bool) -> None:
    hooks = module._forward_pre_hooks
    for key in [key for key, own in hooks.items() if own is hook]:
        del hooks[key]
    if wanted:
        module.register_forward_pre_hook(hook, with_kwargs=True)
