"""A stored vision tower, with llama.cpp's names for its tensors whoever wrote them."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sash.kernels.formats import StoredTensor

NOT_OF_TOWER = r"^(?!(v|mm)\.)|^(v\.head|mm\.a)\."  # SigLIP's own head, and Gemma 4's audio

_PREFIXES = {
    r"^(model\.)?(vision_tower\.(vision_model\.)?|vision_embedder\.|embed_vision\.(?=p))": "v.",
    r"^(model\.)?(multi_modal_projector|embed_vision)\.(multimodal_embedder\.)?": "mm.",
}
# Of transformers' names, and Ollama's.
_RENAMED = {
    r"encoder\.layers": "blk",
    r"embeddings\.|patch_embedder\.|linear\.": "",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"self_attn\.(o|out)_proj|attn_output": "attn_out",
    r"layer_norm1|input_layernorm": "ln1",
    r"layer_norm2|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"post_layernorm": "post_ln",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"patch_embedding|input_proj\b|patch_dense": "patch_embd",
    r"pos(ition)?_embedding(_table)?(\.weight)?": "position_embd.weight",
    r"patch_ln(\d)": r"patch_norm.\1",
    r"pos_norm": "patch_norm.3",
    r"(mm_input|embedding)_projection[._]weight": "input_projection.weight",
    r"mm_soft_emb_norm": "soft_emb_norm",
}


class StoredTower(NamedTuple):
    # A multimodal model's config and its image processor's, as transformers spells them.
    config: Mapping[str, Any]
    processor: Mapping[str, Any]
    files: Callable[[], dict[Path, Mapping[str, StoredTensor]]]  # which may download
    is_gguf: bool
    is_own: bool  # whether it lies in the decoder's files


# It may ask the hub, so it waits for the first image. It can be pickled.
TowerFinder = Callable[[], StoredTower | None]


def tower_tensors(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """All of a file's tensors. The tower's have their standard names, and one or two axes."""
    standard = {}
    for name, tensor in tensors.items():
        for old, new in _PREFIXES.items():
            name = re.sub(old, new, name)
        if not re.search(NOT_OF_TOWER, name):
            for old, new in _RENAMED.items():
                name = re.sub(old, new, name)
            shape = tensor.shape or (1,)
            if len(shape) > 2:  # a convolution's kernels, or a position table for two axes
                cut = 1 if len(shape) == 4 else 2
                shape = math.prod(shape[:cut]), math.prod(shape[cut:])
            tensor = tensor._replace(shape=shape)
        standard[name] = tensor
    return standard
