"""Each family maps its config and weight names to the spec. This table is keyed by model_type."""

from collections.abc import Callable

from sash.model.families import gemma, gpt_neo, llama
from sash.model.families.common import Config
from sash.model.spec import ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "gpt_neo": gpt_neo.gpt_neo,
    "llama": llama.llama,
    "mistral": llama.mistral,
}
