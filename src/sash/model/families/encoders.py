"""What the families of encoders share."""

from sash.model.config_keys import Config
from sash.window import UNBOUNDED, Window

CLASSIFIER_DEFAULTS: dict[str, object] = {"architectures": [], "id2label": None, "num_labels": None}
# The tensors of every head. One that is wanted is read apart from the layers.
HEADS = r"^(\w+\.)?(pooler|cls|lm_head|head|decoder|classifier|qa_outputs)\."


def around(radius: int | None) -> Window:
    """The window of `radius` keys on each side of the query. With None it is the whole text."""
    return Window(UNBOUNDED, UNBOUNDED) if radius is None else Window(radius + 1, ahead=radius)


def is_reranker(config: Config) -> bool:
    labels = len(config.id2label) if config.id2label else config.num_labels
    classifies = (str(name).endswith("ForSequenceClassification") for name in config.architectures)
    return any(classifies) and labels == 1
