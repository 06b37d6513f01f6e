"""Tiny encoders with windows of a few keys, and a tokenizer of letters for them."""

import json
import random
import string

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from support import LAYER_TYPES, VOCABULARY, randomized

GRANITE = "ibm-granite/granite-embedding-small-english-r2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
PIECES = [*SPECIAL, *string.ascii_letters, ":", *(f"##{c}" for c in string.ascii_letters)]

_BERT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 400,
    "pad_token_id": 1,
}
_GEMMA = _BERT | {"num_key_value_heads": 1, "head_dim": 8, "num_hidden_layers": 3}
_GEMMA |= {"layer_types": [LAYER_TYPES[c] for c in "LLG"]}
_GEMMA2 = _GEMMA | {"sliding_window": 3, "global_head_dim": 16, "embedding_dim": 24}
_GEMMA2 |= {"hidden_size_per_layer_input": 12, "num_key_value_heads": 2}
TINY = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-3},
    "longformer": _BERT | {"attention_window": [4, 8], "type_vocab_size": 1},
    "modernbert": _BERT
    | {"num_hidden_layers": 6, "local_attention": 6, "global_attn_every_n_layers": 3}
    | dict.fromkeys(["bos_token_id", "cls_token_id"], 2)
    | dict.fromkeys(["eos_token_id", "sep_token_id"], 3),
    "gemma3_text": _GEMMA
    | {"sliding_window": 6, "use_bidirectional_attention": True, "query_pre_attn_scalar": 8},
    "embedding_gemma2_text": _GEMMA2,
    "embedding_gemma2": {"text_config": _GEMMA2},
}


def save_encoder(folder, family, reranks=False, **overrides):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    keys = json.loads(json.dumps(TINY[family] | overrides)) | ({"num_labels": 1} if reranks else {})
    config = transformers.AutoConfig.for_model(family, **keys)
    kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    with torch.device("cpu"):
        randomized(kind.from_config(config)).save_pretrained(folder)
    backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(PIECES)}))
    backend.add_special_tokens(SPECIAL)
    backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    single, second = "[CLS] $A [SEP]", "$B:1 [SEP]:1" if family == "bert" else "[SEP] $B [SEP]"
    backend.post_processor = processors.TemplateProcessing(
        single, f"{single} {second}", [("[CLS]", 2), ("[SEP]", 3)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=inputs,
        model_max_length=300,
        **{f"{token[1:-1].lower()}_token": token for token in SPECIAL},
    ).save_pretrained(folder)
    return folder


def with_modules(folder, target, *modules, **options):
    """Saves it as sentence-transformers does, and returns that library's model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    first = Transformer(str(folder), **options.pop("transformer", {}))
    model = SentenceTransformer(modules=[first, *modules], device="cpu", **options)
    model.save(str(target), create_model_card=False)
    return model


def words(letters, seed=0):
    """A text of so many tokens."""
    rng = random.Random(seed)
    return "".join(
        rng.choice(["", "", " "]) + rng.choice(string.ascii_letters) for _ in range(letters)
    )


@torch.no_grad()
def last_hidden_state(folder, tokens, global_tokens=()):
    with torch.device("cpu"):
        model = transformers.AutoModel.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        mask = torch.tensor([[int(i in global_tokens) for i in range(len(tokens))]])
        more = {"global_attention_mask": mask} if global_tokens else {}
        return model(torch.tensor([tokens]), **more).last_hidden_state[0].numpy()
