"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor, nn

from sash.errors import SashError
from sash.hf.cache import USE_DEFAULT_CACHE, NewKeys
from sash.hf.masks import Bounds
from sash.hf.packing import POSITIONS, within_documents
from sash.kernels.bands import Band
from sash.kernels.checks import autocast, check_heads, check_no_gradients, checked_scoring
from sash.kernels.operator import attend_bands

# Tensors that models pass on to every attention function, and that the stock eager one ignores.
_IGNORED_TENSORS = {
    POSITIONS,
    "cache_position",
    "cu_seq_lens_k",
    "cu_seq_lens_q",
    "image_position_ids",
    "labels",
    "logits_to_keep",
    "max_length_k",
    "max_length_q",
    "mm_token_type_ids",
    "num_items_in_batch",
    "position_ids",
    "seq_idx",
    "shift_labels",
    "token_type_ids",
}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise SashError("Sash has no attention dropout; call model.eval(), or set it to 0")
    if others.get("output_attentions"):
        raise SashError("output_attentions needs the dense weights, which Sash never makes")
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in _IGNORED_TENSORS:
            raise SashError(f"this model gives its attention {name}, which Sash cannot honour")
    scoring = checked_scoring(query, scaling, softcap, s_aux)
    if isinstance(key, NewKeys):
        if value is not key.new_values:
            raise SashError(f"this model computes with its cached values; {USE_DEFAULT_CACHE}")
        check_no_gradients(query=query, sinks=s_aux)
        bands = _bands(module, attention_mask, query, key.layer.key_count, others)
        return key.layer.attend(query.transpose(1, 2), bands, scoring), None

    query, key, value = autocast(query, key, value)
    check_heads(query, key, value, last_rows=False)
    bands = _bands(module, attention_mask, query, key.shape[2], others)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return attend_bands(query, key, value, bands, scoring), None


def _bands(
    module: nn.Module, mask: object, query: Tensor, key_count: int, others: dict[str, Any]
) -> list[Band]:
    count = query.shape[2]
    if isinstance(mask, Bounds):
        if (mask.shape[2], mask.key_count) != (count, key_count):
            raise SashError(
                f"this model's mask is for {mask.shape[2]} queries and {mask.key_count} keys, "
                f"but its attention has {count} and {key_count}"
            )
        bounds = within_documents(mask.plain().to(query.device), mask.first_query, others)
        return [Band(run, mask.width) for run in bounds.unbind(1)]
    if mask is not None:
        raise SashError(
            "Sash cannot honour a ready-made attention mask, such as a 4-D one; "
            "give a 2-D padding mask, or position_ids for packed sequences"
        )
    # No mask, as in vision towers: attend to all keys. Causal and windowed layers are refused,
    # because transformers' backends disagree on what a missing mask means for them.
    causal = others.get("is_causal")
    if (getattr(module, "is_causal", True) if causal is None else causal) or others.get(
        "sliding_window"
    ):
        raise SashError(f"{type(module).__name__} is causal or windowed, and was given no mask")
    bounds = torch.tensor([0, key_count], device=query.device).expand(len(query), 1, count, 2)
    if count == key_count:
        bounds = within_documents(bounds, 0, {**others, "position_ids": None})
    return [Band(bounds[:, 0], key_count)]
