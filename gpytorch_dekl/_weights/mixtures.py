"""A mixture of linear models as one linear model."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from .gaussians import FullRank
from .ridge import lower_root


def mix(members: Sequence[FullRank], shares: Tensor) -> FullRank:
    """Return the float64 weights, over the members' joined features, that have the moments of their mixture.

    The root's columns are each member's own root and its distance from the mean, so nothing is subtracted.

    Args:
        members: K distributions with one batch shape.
        shares: ``(K, ...)``, summing to 1 over the members.
    """
    ends = list(accumulate(member.mean.size(-1) for member in members))
    means, roots = [], []
    for member, end in zip(members, ends, strict=True):
        others = (end - member.mean.size(-1), ends[-1] - end)
        means.append(pad(member.mean.double(), others))
        roots.append(pad(member.scale_tril.double(), (0, 0, *others)))
    mean = torch.stack([share[..., None] * own for share, own in zip(shares, means, strict=True)]).sum(0)
    columns = [
        share.sqrt()[..., None, None] * torch.cat([root.expand(*own.shape, -1), (own - mean).unsqueeze(-1)], dim=-1)
        for share, own, root in zip(shares, means, roots, strict=True)
    ]
    return FullRank(mean, lower_root(torch.cat(columns, dim=-1)))
