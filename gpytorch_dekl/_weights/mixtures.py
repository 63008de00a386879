"""A mixture of linear models as one linear model, whose Σ is blocks plus a low rank."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from .gaussians import FullRank, Gaussian, LowRankPlusDiagonal, PlusLowRank, squared_norms, triangular_squared_norms
from .ridge import lower_root


class BlocksPlusLowRank(PlusLowRank):
    """Σ = LLᵀ + UUᵀ, for a block-diagonal, lower triangular L. Its KL terms are dense, as a block may be singular.

    Args:
        mean: ``(..., F)``.
        factor: U, ``(..., F, K)``.
        *roots: The blocks of L in order, as stacks ``(..., B, S, S)`` of B blocks of one size. S = 1 is a diagonal.
    """

    def __init__(self, mean: Tensor, factor: Tensor, *roots: Tensor) -> None:
        self.mean, self.factor, self.roots = mean, factor, roots

    @classmethod
    def of(cls, weights: Gaussian) -> "BlocksPlusLowRank":
        """The same distribution, in blocks as small as its structure allows."""
        if isinstance(weights, BlocksPlusLowRank):
            return weights
        mean = weights.mean
        if isinstance(weights, LowRankPlusDiagonal):
            return cls(mean, weights.factor, weights.stddev[..., None, None])
        root = weights.full_rank().scale_tril.expand(*mean.shape, -1)
        return cls(mean, mean.new_empty(*mean.shape, 0), root.unsqueeze(-3))

    def tensors(self) -> dict[str, Tensor]:
        """The constructor's arguments in order, by name."""
        return {"mean": self.mean, "factor": self.factor} | {f"root_{at}": root for at, root in enumerate(self.roots)}

    def with_factor(self, factor: Tensor) -> "BlocksPlusLowRank":
        """The same mean and blocks, with another U."""
        return BlocksPlusLowRank(self.mean, factor, *self.roots)

    def extended(self, count: int) -> "BlocksPlusLowRank":
        """This distribution, followed by ``count`` independent weights that are N(0, 1)."""
        return self.followed_by(self.mean.new_zeros(count), self.mean.new_ones(count))

    def followed_by(self, mean: Tensor, stddev: Tensor) -> "BlocksPlusLowRank":
        """This distribution, followed by independent weights. Their moments broadcast to ``(..., count)``."""
        shape = *self.mean.shape[:-1], mean.size(-1)
        roots = _stacked([*self.roots, stddev.expand(shape)[..., None, None]])
        factor = torch.cat([self.factor, self.factor.new_zeros(*shape, self.factor.size(-1))], dim=-2)
        return BlocksPlusLowRank(torch.cat([self.mean, mean.expand(shape)], dim=-1), factor, *roots)

    def _times_root(self, draws: Tensor) -> Tensor:
        blocks = [torch.einsum("...bjk,s...bk->s...bj", *pair).flatten(-2) for pair in self._by_stack(draws)]
        return torch.cat(blocks, dim=-1)

    def _variances(self, columns: Tensor) -> Tensor:
        variances = squared_norms(self.factor, columns)
        for root, own in zip(self.roots, columns.split_with_sizes(self._widths(), -2), strict=True):
            count, size = root.shape[-3:-1]
            if size == 1:
                variances = variances + root.flatten(-3).square() @ (own * own)
            elif count == 1:
                variances = variances + triangular_squared_norms(root.squeeze(-3), own)
            else:
                projected = root.mT @ own.reshape(*own.shape[:-2], 1, count, size, -1)
                variances = variances + (projected * projected).sum((-3, -2))
        return variances

    def _project(self, features: Tensor) -> Tensor:
        blocks = [torch.einsum("...bjk,...nbj->...nbk", *pair).flatten(-2) for pair in self._by_stack(features)]
        return torch.cat([*blocks, features @ self.factor], dim=-1)

    def _trace(self) -> Tensor:
        return self.factor.square().sum((-2, -1)) + sum(root.square().sum((-3, -2, -1)) for root in self.roots)

    def _logdet(self) -> Tensor:
        return self.full_rank()._logdet()

    def _signal_to_noise(self) -> Tensor:
        return self.full_rank()._signal_to_noise()

    def _widths(self) -> list[int]:
        return [root.size(-3) * root.size(-2) for root in self.roots]

    def _by_stack(self, values: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Pair each stack of roots with its part ``(..., B, S)`` of values ``(..., F)``."""
        parts = values.split(self._widths(), dim=-1)
        return ((root, part.unflatten(-1, root.shape[-3:-1])) for root, part in zip(self.roots, parts, strict=True))


def mix(members: Sequence[Gaussian], shares: Tensor) -> BlocksPlusLowRank:
    """Return the float64 weights, over the members' joined features, that have the moments of their mixture.

    The blocks are the members' own roots, and the factor holds their distances from the mean, so nothing is subtracted.

    Args:
        members: K distributions with one batch shape.
        shares: ``(K, ...)``, summing to 1 over the members.
    """
    members = [member.map(Tensor.double) for member in members]
    mean = torch.cat([share[..., None] * member.mean for share, member in zip(shares, members, strict=True)], dim=-1)
    own_means = _block_diagonal([member.mean.unsqueeze(-1) for member in members])
    scaled = [BlocksPlusLowRank.of(member.times(share.sqrt())) for share, member in zip(shares, members, strict=True)]
    factor = torch.cat([_block_diagonal([member.factor for member in scaled]), scatter(own_means, shares)], dim=-1)
    return BlocksPlusLowRank(mean, factor, *_stacked(root for member in scaled for root in member.roots))


def scatter(means: Tensor, shares: Tensor) -> Tensor:
    """Return a root ``(..., F, K)`` of the covariance of K means ``(..., F, K)``, which have shares ``(K, ...)``."""
    shares = shares.movedim(0, -1).unsqueeze(-2)
    return (means - (shares * means).sum(-1, keepdim=True)) * shares.sqrt()


def with_shared_covariance(weights: Gaussian) -> FullRank:
    """Give T outputs, whose mean is ``(T, F)``, one covariance between them: the average of their own."""
    if isinstance(weights, FullRank) and weights.scale_tril.shape[:-2].numel() == 1:
        return FullRank(weights.mean, weights.scale_tril.view(1, *weights.scale_tril.shape[-2:]))
    own = BlocksPlusLowRank.of(weights)
    # The outputs' roots side by side are a root of the sum.
    factor, *roots = (part.movedim(0, -2).flatten(-2)[None] / len(part) ** 0.5 for part in (own.factor, *own.roots))
    shared = BlocksPlusLowRank(own.mean[:1], factor, *map(lower_root, roots))
    return FullRank(own.mean, shared.full_rank().scale_tril)


def _stacked(roots: Iterable[Tensor]) -> list[Tensor]:
    """Join neighbouring stacks of one size, which then take one product, and drop the empty ones."""
    runs = groupby((root for root in roots if root.size(-3)), key=lambda root: root.size(-1))
    return [torch.cat(list(run), dim=-3) for _, run in runs]


def _block_diagonal(blocks: Sequence[Tensor]) -> Tensor:
    width, start, rows = sum(block.size(-1) for block in blocks), 0, []
    for block in blocks:
        rows.append(pad(block, (start, width - start - block.size(-1))) if width else block)  # Torch 2.7 would refuse.
        start += block.size(-1)
    return torch.cat(rows, dim=-2)
