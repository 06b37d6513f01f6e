"""CUDA graphs for decode steps, since launching their kernels takes longer than running them."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from sash.kernels.interface import GraphCapture
from sash.model.step import Forward, Step


class GraphRunner:
    """Captures the first decode step of each shape, and runs later ones by overwriting its inputs.

    The shape is the batch size, and the tables' lengths as the path has rounded them up.
    """

    def __init__(self, forward: Forward, record: GraphCapture) -> None:
        self._forward = forward
        self._record = record
        self._graphs: dict[object, tuple[list[Tensor], Callable[[], Tensor]]] = {}

    def __call__(self, step: Step) -> Tensor | None:
        batches: list[Any] = list({id(batch): batch for batch in step.batches or ()}.values())
        if not batches or any(batch.longest > 1 for batch in batches):
            return self._forward(step)

        inputs = [step.tokens, step.positions, *(t for batch in batches for t in batch.tensors)]
        shape = tuple(tensor.shape for tensor in inputs)
        if shape not in self._graphs:
            self._graphs[shape] = inputs, self._record(lambda: cast(Tensor, self._forward(step)))
        captured, launch = self._graphs[shape]
        with torch.inference_mode():  # in which the captured tensors may have been made
            for target, source in zip(captured, inputs, strict=True):
                target.copy_(source)
        return launch()
