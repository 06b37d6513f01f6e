"""Finds and opens a draft, and refuses a pair of models that cannot work together."""

import logging
from functools import partial

from sash.cache.groups import KVGroups
from sash.checkpoint.gguf.architectures import ASSISTANT
from sash.checkpoint.gguf.kinds import read_header
from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.open import open_checkpoint
from sash.engine.speculation.assistant import AssistantDrafter
from sash.engine.speculation.draft_model import DraftModelDrafter
from sash.engine.speculation.drafter import Source
from sash.engine.transaction import Transaction
from sash.errors import SashError, prefixed_errors
from sash.kernels.interface import AnyKernels
from sash.model.assistant import Assistant
from sash.model.assistant_spec import read_assistant_spec
from sash.model.config import is_assistant, spec_of
from sash.model.open import OpenModel, open_model
from sash.model.runner import ModelRunner
from sash.model.spec import ModelSpec
from sash.text.load import find_tokenizer
from sash.text.tokenizer import Tokenizer

_MOST_PADDING = 1024  # rows by which two embeddings of one vocabulary may differ


class DraftLoader:
    """Making one reads no weights, so most refusals come before any download."""

    def __init__(self, name: str, target: ModelSpec, kernels: AnyKernels, reuse: bool) -> None:
        self._prefix, self._kernels, self._reuse = f"the draft {name}: ", kernels, reuse
        self._assistant = None
        self.budget_share = 0.0  # of the cache
        with prefixed_errors(self._prefix):
            self._checkpoint = open_checkpoint(name)
            if is_assistant(self._checkpoint.config):
                self._assistant = read_assistant_spec(self._checkpoint, target)
                self.spec = self._assistant.decoder
                return
            self.spec = spec_of(self._checkpoint)
            if abs(self.spec.vocabulary - target.vocabulary) > _MOST_PADDING:
                raise _other_size(self.spec.vocabulary, target.vocabulary)
            self._tokenizer = find_tokenizer(self._checkpoint)
        # It changes no result, so nothing is lost by halving its time.
        if kernels.quantizes and not self.spec.is_stored_quantized:
            self.spec = self.spec.quantized("int8", None)
        ours, theirs = (
            sum(KVGroups(s.topology, "float16").page_bytes) for s in (self.spec, target)
        )
        self.budget_share = ours / (ours + theirs)

    def load(
        self, target: OpenModel, tokenizer: Tokenizer | None, transaction: Transaction
    ) -> tuple[Source, list[ModelRunner]]:
        """Also returns the draft's runner, unless it is an assistant, which has no cache."""
        with prefixed_errors(self._prefix):
            if self._assistant:
                assistant = Assistant(
                    self._assistant, self._checkpoint, target.runner, target.dtype
                )
                return partial(AssistantDrafter, assistant), []
            cache, vocabulary = target.runner.cache, target.runner.decoder.spec.vocabulary
            budget = int(cache.budget * self.budget_share / (1 - self.budget_share))
            check = partial(self._check_vocabulary, tokenizer, vocabulary)
            opened, _ = open_model(
                self._checkpoint, self.spec, self._kernels, "auto", budget, cache.chunk_size, check
            )
        same = self.spec.vocabulary == vocabulary
        source = partial(DraftModelDrafter, opened.runner, transaction, self._reuse, same)
        return source, [opened.runner]

    def _check_vocabulary(self, target: Tokenizer | None, size: int) -> None:
        if not (target and self._tokenizer):
            if self.spec.vocabulary != size:
                raise _other_size(self.spec.vocabulary, size)
            return
        draft = self._tokenizer.load()
        for token in range(min(size, self.spec.vocabulary)):
            if target.backend.id_to_token(token) != draft.backend.id_to_token(token):
                # Formats spell a token differently, and tuning renames the reserved ones.
                ours, theirs = draft.read_token_bytes(token), target.read_token_bytes(token)
                is_control = token in draft.control or token in target.control
                if ours and theirs and ours != theirs and not is_control:
                    raise SashError(
                        f"it has another vocabulary: its token {token} is {ours!r}, "
                        f"and the model's is {theirs!r}"
                    )


def assistant_beside(
    checkpoint: Checkpoint, target: OpenModel, transaction: Transaction
) -> list[Source]:
    """Loads a GGUF assistant from the folder of a GGUF model, if one suits it and there is room."""
    runner, kernels = target.runner, target.runner.kernels
    for path in sorted(checkpoint.source.folder.glob("mtp-*.gguf")) if checkpoint.header else ():
        try:
            if read_header(path).metadata.get("general.architecture", str, "") == ASSISTANT:
                loader = DraftLoader(str(path), runner.decoder.spec, kernels, reuse=False)
                needed = loader.spec.weight_bytes(target.dtype, packed=kernels.quantizes)
                if needed + runner.cache.budget <= kernels.arrays.free_bytes():
                    return [loader.load(target, None, transaction)[0]]
        except (SashError, OSError) as error:  # nobody asked for it, and it may be another model's
            logging.getLogger(__name__).info("Sash leaves out %s: %s", path, error)
    return []


def _other_size(ours: int, theirs: int) -> SashError:
    return SashError(f"it has another vocabulary: {ours:,} tokens, and the model has {theirs:,}")
