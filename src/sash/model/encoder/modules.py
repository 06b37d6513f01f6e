"""An encoder's head and its rules for texts, from the files of sentence-transformers or of GGUF."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, cast, get_args

from sash.checkpoint.gguf.header import Header
from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.source import WEIGHTS, Source
from sash.errors import SashError, prefixed_errors, shown, whole_number
from sash.model.encoder.spec import Dense, Function, HeadSpec, LayerNorm, Pooling, TextRules
from sash.model.spec import ModelSpec

_MODULES, _MODEL = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER = "sentence_bert_config.json"
# The older spelling of each pooling, in the order in which they are joined.
_POOLING_KEYS: dict[str, Pooling] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# By pooling_type. Without one, the file's original had no modules.
_GGUF_POOLINGS: dict[int, Pooling] = {0: "mean", 1: "mean", 2: "cls", 3: "lasttoken"}
_UNSUPPORTED_KEYS = "config_args config_kwargs processing_kwargs tokenizer_name_or_path".split()


def read_modules(checkpoint: Checkpoint, spec: ModelSpec) -> tuple[HeadSpec, TextRules]:
    classifier = spec.encoder.classifier if spec.encoder else None
    if checkpoint.header:
        return _in_gguf(checkpoint.header, classifier), TextRules()
    source = checkpoint.source
    source.require_known(_MODULES)  # without it, the pooling would be a guess
    modules = source.read_json(_MODULES, list) or []
    model, transformer = (
        (source.read_json(name) or {}) if modules else {} for name in (_MODEL, _TRANSFORMER)
    )
    reranks = model.get("model_type") == "CrossEncoder"
    head = replace(_head(source, modules), reranks=reranks)
    head = classifier if classifier and len(modules) < 2 else head
    if head.reranks and (labels := head.size(spec.output_size)) != 1:
        raise SashError(f"a reranker must give one score, and this one's modules give {labels}")
    if head.reranks:
        head = replace(head, stages=(*head.stages, _score_function(model, checkpoint.config)))
    elif size := model.get("truncate_dim"):
        head = replace(head, stages=(*head.stages, whole_number("truncate_dim", size, 1)))
    return head, _rules(model, transformer, source.read_json("tokenizer_config.json") or {})


def _head(source: Source, modules: list[Any]) -> HeadSpec:
    head = HeadSpec()
    for index, module in enumerate(modules):
        match module:
            case {"type": str(kind), "path": str(path)} if ".." not in path and path[:1] != "/":
                folder = PurePosixPath(path)
            case _:
                raise SashError(f"{_MODULES} has {shown(module)}, not a type and a folder in it")
        name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else ""
        with prefixed_errors(f"in the module {path or index}, "):
            if (index, name) == (1, "Pooling"):
                head = _pooling(_config(source, folder))
            elif index > 1 and name in ("Dense", "Dropout", "LayerNorm", "Normalize"):
                head = replace(head, stages=(*head.stages, *_stages(source, name, folder)))
            elif (index, name) != (0, "Transformer"):
                raise SashError(f"the type {shown(kind)} is not supported in that place")
    return head


def _config(source: Source, folder: PurePosixPath) -> dict[str, Any]:
    config: dict[str, Any] | None = source.read_json(str(folder / "config.json"))
    if config is None:
        raise SashError("config.json is missing")
    return config


def _pooling(config: Mapping[str, Any]) -> HeadSpec:
    older = [mode for key, mode in _POOLING_KEYS.items() if config.get(f"pooling_mode_{key}")]
    modes = config.get("pooling_mode") or older or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if any(mode not in get_args(Pooling) for mode in modes):
        raise SashError(f"the pooling_mode {shown(modes)} is not supported")
    return HeadSpec(tuple(modes), pools_prompt=bool(config.get("include_prompt", True)))


def _stages(source: Source, name: str, folder: PurePosixPath) -> list[Dense | LayerNorm | Function]:
    if name in ("Dropout", "Normalize"):
        return ["normalize"] if name == "Normalize" else []
    if (file := source.find(str(folder / WEIGHTS))) is None:
        raise SashError(f"{WEIGHTS} is missing; Sash reads no pickled weights")
    if name == "LayerNorm":
        return [LayerNorm("norm", 1e-5, file)]
    config = _config(source, folder)
    for key, usual in (("module_input_name", "sentence_embedding"), ("use_residual", False)):
        if config.get(key, usual) != usual:
            raise SashError(f"{key}={shown(config[key])} is not supported")
    outputs = whole_number("out_features", config.get("out_features"), 1)
    return [Dense("linear", outputs, file), _function(config.get("activation_function", "Tanh"))]


def _score_function(model: Mapping[str, Any], config: Mapping[str, Any]) -> Function:
    """Where three generations of `CrossEncoder` have kept it."""
    section = config.get("sentence_transformers")
    return _function(
        model.get("activation_fn")
        or (isinstance(section, dict) and section.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )


def _function(torch_class: object) -> Function:
    if (name := str(torch_class).rpartition(".")[2].lower()) not in get_args(Function):
        raise SashError(f"the activation function {shown(torch_class)} is not supported")
    return cast(Function, name)


def _rules(
    model: Mapping[str, Any], transformer: Mapping[str, Any], tokenizer: Mapping[str, Any]
) -> TextRules:
    if key := next(filter(transformer.get, _UNSUPPORTED_KEYS), None):
        raise SashError(f"the key {key} of {_TRANSFORMER} is not supported")
    stored = model.get("prompts") or {}
    if not isinstance(stored, dict) or not all(isinstance(p, str | None) for p in stored.values()):
        raise SashError(f"the prompts of {_MODEL} must be texts by name")
    # Every model answers to these two names, so that a pipeline may always give them.
    prompts = {"query": "", "document": stored.get("passage") or stored.get("corpus") or ""}
    prompts |= {name: prompt for name, prompt in stored.items() if prompt is not None}
    if (default := str(model.get("default_prompt_name") or "")) and default not in prompts:
        raise SashError(f"the default_prompt_name {shown(default)} is none of the prompts")
    limit = transformer.get("max_seq_length") or tokenizer.get("model_max_length")
    return TextRules(
        prompts,
        prompts.get(default, ""),
        int(limit) if isinstance(limit, int | float) and 1 <= limit < 2**31 else None,
        lowercase=bool(transformer.get("do_lower_case")),
        templated="message" in (transformer.get("modality_config") or ()),
    )


def _in_gguf(header: Header, classifier: HeadSpec | None) -> HeadSpec:
    """The file does not say what follows the last matrix, so both kinds get the usual function."""
    metadata, tensors = header
    if classifier:
        if "cls.weight" not in tensors:
            raise SashError(
                "this reranker's file lacks the pooler, which llama.cpp's converter drops, so its "
                "scores would be wrong; give the original model"
            )
        names = iter(["cls", "cls.norm", "cls.output"][:: 1 if "cls.norm.weight" in tensors else 2])
        stages = (
            replace(stage, name=next(names)) if isinstance(stage, Dense | LayerNorm) else stage
            for stage in classifier.stages
        )
        return replace(classifier, stages=(*stages, "sigmoid"))
    name = metadata.require("general.architecture", str)
    if (kind := metadata.get(f"{name}.pooling_type", int, 0)) not in _GGUF_POOLINGS:
        raise SashError(f"{name}.pooling_type={kind} is not supported without a classifier")
    dense = [
        Dense(module, tensors[f"{module}.weight"].shape[0])
        for module in ("dense_2", "dense_3")
        if f"{module}.weight" in tensors
    ]
    if name == "gemma-embedding" and not dense:
        raise SashError(
            "this file lacks EmbeddingGemma's dense layers, so its vectors would not be the "
            "model's; take one that was converted with --sentence-transformers-dense-modules"
        )
    return HeadSpec((_GGUF_POOLINGS[kind],), (*dense, "normalize"))
