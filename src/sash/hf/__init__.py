"""`sash.hf.enable`: Sash's kernel and cache inside a transformers model."""

import inspect
from collections.abc import Callable
from typing import Any

from sash.system.extras import require

require("hf", "sash.hf")

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sash.errors import SashError
from sash.hf.attention import attend
from sash.hf.cache import adopt_cache
from sash.hf.masks import make_bounds
from sash.hf.packing import forward_position_ids

NAME = "sash"


# Without a registered mask function, transformers builds no mask and padding is ignored.
AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_bounds)


def enable[ModelT: nn.Module](model: ModelT, *, cache: bool = True) -> ModelT:
    """Makes this model, and no other, use Sash's attention. Returns it.

    `model.set_attn_implementation("sdpa")` undoes it.

    Args:
        cache: whether to put rolling caches in place of transformers' default ones.
    """
    submodels: list[Any] = [
        submodel for submodel in model.modules() if isinstance(submodel, PreTrainedModel)
    ]
    if not submodels:
        raise SashError(f"{type(model).__name__} is not a transformers model")
    for submodel in submodels:
        if not submodel._can_set_attn_implementation():
            raise SashError(
                f"{type(submodel).__name__} has attention code of its own, outside transformers' "
                "attention interface, so Sash cannot take its place"
            )
    submodels[0].set_attn_implementation(NAME)
    for module in model.modules():
        # Hook the layers, not the model, because a model may create its cache inside forward().
        is_layer = hasattr(module, "layer_idx") and hasattr(module, "config")
        _set_hook(module, adopt_cache, cache and is_layer)
    for submodel in submodels:
        innermost = sum(isinstance(child, PreTrainedModel) for child in submodel.modules()) == 1
        takes_any_keyword = (
            inspect.getfullargspec(inspect.unwrap(submodel.forward)).varkw is not None
        )
        _set_hook(submodel, forward_position_ids, innermost and takes_any_keyword)
    return model


def _set_hook(module: nn.Module, hook: Callable[..., Any], wanted: bool) -> None:
    hooks = module._forward_pre_hooks
    for key in [key for key, registered in hooks.items() if registered is hook]:
        del hooks[key]
    if wanted:
        module.register_forward_pre_hook(hook, with_kwargs=True)
