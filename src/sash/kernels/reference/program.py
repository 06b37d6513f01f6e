"""What each record of a program computes. A path on torch's tensors may replace some of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sash.kernels import program as ops
from sash.kernels.reference import layer
from sash.kernels.step import Step
from sash.kernels.torch_arrays import upload

Buffers = dict[str, Tensor]


class TensorProgram:
    """A loop over the records."""

    def __init__(self, records: Iterable[Any]) -> None:
        self._records = tuple(records)

    def __call__(self, step: Step, wanted: Sequence[str], /, **given: Tensor) -> list[Tensor]:
        buffers = self._buffers(given)
        for record in self._records:
            if isinstance(record, ops.Head) and not {*wanted} & {*ops.HEAD_BUFFERS}:
                continue
            if not self._run(record, step, buffers):
                return []
        return [buffers[name] for name in wanted]

    def _buffers(self, given: Buffers) -> Buffers:
        return given

    def _run(self, record: Any, step: Step, buffers: Buffers) -> bool:
        """Returns whether any row is left."""
        match record:
            case ops.Embed(table, into, by):
                buffers[into] = selected(table.weight, getattr(step, by)).float()
            case ops.Insert(into):
                for row, vectors in step.inserted:
                    buffers[into][row : row + len(vectors)] = vectors
            case ops.Zero(into, like):
                buffers[into] = torch.zeros_like(buffers[like])
            case ops.Copy(sources, into):
                buffers[into] = torch.cat([buffers[name] for name in sources], dim=1)
            case ops.Scale(factor, buffer):
                buffers[buffer].mul_(factor)
            case ops.Normalize(norm, buffer):
                x = buffers[buffer]
                buffers[buffer] = layer.normalize(by_norm(x, norm), norm).view_as(x)
            case ops.Add(source, into, norm):
                layer.add_normalized(norm, *(by_norm(buffers[n], norm) for n in (source, into)))
            case ops.Project(matrix, source, into):
                buffers[into] = layer.project(buffers[source], matrix)
            case ops.StoreKeys():
                if writes := step.layers[record.layer].writes:
                    x = selected(buffers["x"], writes.rows)
                    layer.store_keys(record, x, step.pages[record.layer], writes.batch)
            case ops.Attend():
                if not (queries := step.layers[record.layer].queries):
                    return False
                narrow(buffers, queries.rows)
                pages = step.pages[record.kv_source]
                layer.add_attention(record, buffers["x"], pages, queries.batch)
            case ops.FeedForward(source=source, into=into):
                factors = columns(buffers, record.factors, len(record.up.weight))
                layer.add_feed_forward(record, buffers[source], buffers[into], factors)
            case ops.Mixture(source=source, into=into):
                layer.add_experts(record, buffers[source], buffers[into])
            case ops.Head():
                buffers["logits"], buffers["log_sum_exp"] = layer.head(record, buffers["x"])
            case _:
                raise TypeError(f"the reference has no operation {type(record).__name__}")
        return True


def selected(x: Tensor, index: Sequence[int] | Tensor | None) -> Tensor:
    if index is None:
        return x
    return x.index_select(0, index if isinstance(index, Tensor) else upload(index, x.device))


def narrow(buffers: Buffers, index: Sequence[int] | None) -> None:
    for name in () if index is None else list(buffers):
        buffers[name] = selected(buffers[name], index)


def by_norm(x: Tensor, norm: ops.Norm | None) -> Tensor:
    """A view whose rows are as wide as the norm."""
    return x.view(-1, len(norm.gain)) if norm else x


def columns(buffers: Buffers, start: tuple[str, int] | None, count: int) -> Tensor | None:
    return buffers[start[0]].narrow(1, start[1], count) if start else None
