"""Each family maps its config and weight names to the spec. This table is keyed by model_type."""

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

FAMILIES = {
    "cohere2": cohere2.COHERE2,
    "exaone4": exaone4.EXAONE4,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma3_text": gemma.GEMMA3_TEXT,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gpt_neo": gpt_neo.GPT_NEO,
    "gpt_oss": gpt_oss.GPT_OSS,
    "llama": llama.LLAMA,
    "ministral": llama.MINISTRAL,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "olmo3": olmo3.OLMO3,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "starcoder2": starcoder2.STARCODER2,
}
