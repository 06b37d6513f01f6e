"""Replays decode steps, for paths on which launching a step costs more than computing it."""

import threading
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from sash.kernels.interface import Recorder
from sash.model.step import Step

Forward = Callable[[Step], Tensor | None]


class Replayer:
    """Records the first decode step of each shape, and runs later ones by overwriting its inputs.

    The shape is the batch size, and the tables' lengths as the path has rounded them up.
    """

    def __init__(self, forward: Forward, record: Recorder) -> None:
        self._forward = forward
        self._record = record
        self._recordings: dict[object, tuple[list[Tensor], Callable[[], Tensor]]] = {}
        self._lock = threading.Lock()

    def __call__(self, step: Step) -> Tensor | None:
        shares = [rows for layer in step.layers for rows in layer]
        batches: list[Any] = list({id(rows): rows.batch for rows in shares if rows}.values())
        whole = all(rows and rows.index is None for rows in shares)
        if not whole or any(batch.longest > 1 for batch in batches):
            return self._forward(step)

        inputs = [step.tokens, step.positions, *(own for batch in batches for own in batch.tensors)]
        shape = tuple(tensor.shape for tensor in inputs)
        with self._lock:
            if shape not in self._recordings:
                replay = self._record(lambda: cast(Tensor, self._forward(step)))
                self._recordings[shape] = inputs, replay
            recorded, replay = self._recordings[shape]
            with torch.inference_mode():  # in which the recorded tensors may have been made
                for target, source in zip(recorded, inputs, strict=True):
                    target.copy_(source)
            return replay()
