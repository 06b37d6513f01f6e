"""The gradients of banded attention in plain PyTorch, computed in float32."""

import torch
from torch import Tensor

from sash.kernels.program import Scoring
from sash.kernels.reference.attention import SLICE, scores_of, visible_keys
from sash.kernels.tensors import Gradients, SavedForBackward


def attend_backward(
    attended: SavedForBackward, bounds: Tensor, scoring: Scoring, grad: Tensor
) -> Gradients:
    queries, keys, values, out, log_sum_exp = (x.float() for x in attended)
    group = queries.shape[2] // keys.shape[2]
    deltas = (grad.float() * out).sum(dim=3).contiguous()
    query_grads, key_grads, value_grads = (x.new_zeros(x.shape) for x in (queries, keys, values))
    for sequence in range(len(queries)):
        for start in range(0, queries.shape[1], SLICE):
            rows = sequence, slice(start, start + SLICE)
            columns, visible = visible_keys(bounds[rows])
            k, v = (x[sequence, columns].repeat_interleave(group, dim=1) for x in (keys, values))
            scores = scores_of(queries[rows], k, scoring)
            weights = (scores - log_sum_exp[rows][..., None]).exp().masked_fill(~visible, 0)
            weight_grads = torch.einsum("qhd,khd->qhk", grad[rows].float(), v)
            score_grads = weights * (weight_grads - deltas[rows][..., None]) * scoring.scale
            if scoring.softcap is not None:
                score_grads *= 1 - (scores / scoring.softcap) ** 2
            query_grads[rows] = torch.einsum("qhk,khd->qhd", score_grads, k)
            for total, left, right in (
                (key_grads, score_grads, queries),
                (value_grads, weights, grad),
            ):
                by_head = torch.einsum("qhk,qhd->khd", left, right[rows].float())
                total[sequence, columns] += by_head.unflatten(1, (-1, group)).sum(dim=2)
    query_grads, key_grads, value_grads = (
        x.to(grad.dtype) for x in (query_grads, key_grads, value_grads)
    )
    return Gradients(query_grads, key_grads, value_grads, deltas)
