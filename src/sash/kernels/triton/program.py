"""A program on the GPU: the reference's loop, with Triton's kernels for the heavy records.

Two fusions save launches. An operation's update stays pending, and joins its buffer in the launch
that normalises that for the next operation. And a layer's keys share the product of its queries.
"""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from sash.kernels import program as ops
from sash.kernels.reference.program import (
    Buffers,
    TensorProgram,
    by_norm,
    columns,
    narrow,
    selected,
)
from sash.kernels.step import Step
from sash.kernels.triton import rows
from sash.kernels.triton.gpu import Gpu
from sash.kernels.triton.layer import Attention, Experts, KeyWriter, Mlp, project, with_bias
from sash.kernels.triton.rows import Pending


class _PendingBuffers(dict[str, Tensor]):
    """Reading a buffer first adds the update that is pending for it."""

    def __init__(self, gpu: Gpu, given: Buffers) -> None:
        super().__init__(given)
        self._gpu, self._pending = gpu, dict[str, Pending]()

    def __getitem__(self, name: str) -> Tensor:
        if update := self._pending.pop(name, None):
            rows.add(self._gpu, super().__getitem__(name), update)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Tensor) -> None:
        self._pending.pop(name, None)
        super().__setitem__(name, value)

    def add(self, name: str, update: Pending) -> None:
        self[name] = self[name]  # settles any earlier update
        self._pending[name] = update

    def normalized(self, name: str, norm: ops.Norm | None, dtype: torch.dtype) -> Tensor:
        update = self._pending.pop(name, None)
        return rows.normalize(self._gpu, self[name], norm, dtype, update)


class TritonProgram(TensorProgram):
    def __init__(self, gpu: Gpu, records: Iterable[ops.Record]) -> None:
        super().__init__(_fused(gpu, records))
        self._gpu = gpu

    def _buffers(self, given: Buffers) -> Buffers:
        return _PendingBuffers(self._gpu, given)

    def _run(self, record: Any, step: Step, buffers: Buffers) -> bool:
        gpu, buffers = self._gpu, cast(_PendingBuffers, buffers)
        match record:
            case KeyWriter():
                if writes := step.layers[record.layer].writes:
                    x = selected(buffers["x"], writes.rows)
                    record(x, step.pages[record.layer], writes.batch)
            case Attention():
                writes, queries = step.layers[record.layer]
                with_keys = writes is queries and not (queries and queries.rows)
                if record.keys and not with_keys:
                    self._run(record.keys, step, buffers)
                if not queries:
                    return False
                narrow(buffers, queries.rows)
                inputs = buffers.normalized("x", record.before, record.dtype)
                pages = step.pages[record.kv_source]
                buffers.add("x", record.update(inputs, pages, queries.batch, with_keys))
            case Mlp():
                inputs = buffers.normalized(record.source, record.before, record.dtype)
                factors = columns(buffers, record.factors, record.size)
                buffers.add(record.into, record.update(inputs, factors))
            case Experts():
                inputs = buffers.normalized(record.source, record.before, record.dtype)
                buffers.add(record.into, record.update(buffers[record.source], inputs))
            case ops.Normalize(norm, buffer):
                x = buffers[buffer]
                buffers[buffer] = rows.normalize(gpu, by_norm(x, norm), norm, x.dtype).view_as(x)
            case ops.Add(source, into, norm):
                update = Pending(by_norm(buffers[source], norm), None, norm)
                rows.add(gpu, by_norm(buffers[into], norm), update)
            case ops.Project(matrix, source, into):
                inputs = buffers.normalized(source, None, matrix.weight.dtype)
                buffers[into] = with_bias(project(gpu, inputs, matrix))
            case ops.Head(before, output, cap):
                inputs = buffers.normalized("x", before, output.weight.dtype)
                logits = buffers["logits"] = with_bias(project(gpu, inputs, output))
                if cap is not None:
                    logits.div_(cap).tanh_().mul_(cap)
                buffers["log_sum_exp"] = logits.logsumexp(dim=1, keepdim=True)
            case _:
                return super()._run(record, step, buffers)
        return True


def _fused(gpu: Gpu, records: Iterable[ops.Record]) -> Iterator[object]:
    """Joins matrices as the records come, so that few are ever held twice."""
    keys: KeyWriter | None = None  # of the record before
    for record in records:
        attention = record if isinstance(record, ops.Attend) else None
        if keys and not (attention and keys.joins(attention)):
            yield keys
            keys = None
        match record:
            case ops.Attend():
                yield Attention(gpu, record, keys)
            case ops.FeedForward():
                yield Mlp(gpu, record)
            case ops.Mixture():
                yield Experts(gpu, record)
            case _ if not isinstance(record, ops.StoreKeys):
                yield record
        keys = KeyWriter(gpu, record) if isinstance(record, ops.StoreKeys) else None
    if keys:
        yield keys
