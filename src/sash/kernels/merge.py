"""Joins attention over disjoint sets of keys."""

import torch
from torch import Tensor


def merge(
    out: Tensor, log_sum_exp: Tensor, other: Tensor, other_log_sum_exp: Tensor
) -> tuple[Tensor, Tensor]:
    """Merges by log-sum-exp, in float32. An empty set has the output 0 and log-sum-exp -inf."""
    gap = torch.where(other_log_sum_exp == -torch.inf, -torch.inf, other_log_sum_exp - log_sum_exp)
    merged = torch.lerp(out.float(), other.float(), gap.sigmoid()[..., None])
    return merged, torch.logaddexp(log_sum_exp, other_log_sum_exp)
