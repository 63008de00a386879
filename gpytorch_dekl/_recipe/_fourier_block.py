"""The regressor's Fourier block, and its predictions of rows that it has not seen."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._utils.memory import join_rows
from .._utils.random import permutation
from .._utils.sources import CHUNK_SIZE
from .._weights import FullRank
from ..likelihoods import ENDLESS_NOISE
from ..models import DEKL, Predictor, fit_kernel, posterior_on
from ..variational import posterior_weights
from ._folds import Folds

# The kernel needs about this many rows, however few the groups are.
_MIN_KERNEL_ROWS = 50


class Block(NamedTuple):
    """A network, and the weights ``(T, F)`` of its features for the standardised targets."""

    network: nn.Module
    weights: FullRank


@torch.no_grad()
def fit_blocks(
    sizes: Sequence[int],
    x: Tensor,
    y: Tensor,
    is_known: Tensor,
    precision: Tensor,
    folds: Folds,
    generator: torch.Generator,
) -> Iterator[tuple[Block, Tensor, Tensor]]:
    """Yield a block of each size for one kernel, and its means and variances ``(M, T)`` at the held-out rows.

    Args:
        sizes: Numbers of features.
        x: Standardised numbers ``(N, D)``.
        y: Standardised targets ``(N, T)``. The missing ones are filled with guesses, which set only the kernel.
        is_known: Which are not missing.
        precision: Each row's, ``(N,)``.
        folds: If they have groups, whole folds are left out. Otherwise one row at a time is.
        generator: The source of the frequencies.
    """
    precision = precision / precision.mean()
    rows = slice(None) if folds.groups is None else _few_of_each(folds.groups, generator)
    kernel = fit_kernel(x[rows], y[rows], precision[rows], generator)
    noise = kernel.noise / precision[:, None]
    noise = noise.masked_fill(~is_known, ENDLESS_NOISE)
    for size in sizes:
        network = kernel.features(size, like=x, generator=generator)
        by_target = [_fit_target(network, x, *target, folds) for target in zip(y.mT, noise.mT, strict=True)]
        weight_mean, scale_tril, mean, variance = map(torch.stack, zip(*by_target, strict=True))
        yield Block(network, FullRank(weight_mean, scale_tril)), mean.mT, variance.mT


def _fit_target(network: nn.Module, x: Tensor, y: Tensor, noise: Tensor, folds: Folds) -> tuple[Tensor, ...]:
    """Return the mean and the root of the weights, and the held-out means and variances."""
    model = posterior_on(network, x, y, noise)
    if folds.groups is not None:
        parts = [
            _moments(posterior_on(network, x, y, noise.index_fill(0, rows, ENDLESS_NOISE)), x[rows])
            for rows in folds.parts()
        ]
        mean, variance = torch.cat(parts, dim=-1)
    else:
        mean, variance = leave_one_out(model, x, y, noise)[:, folds.held_out]
    weights = posterior_weights(model).full_rank()
    return weights.mean.detach(), weights.scale_tril, mean, variance


def leave_one_out(posterior: DEKL, x: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """Return the mean and the variance at each of a posterior's rows, had it not seen that row: ``(2, N)``."""
    mean, variance = _moments(posterior, x)
    unexplained = (1 - variance / noise).clamp_min(1e-12)
    return torch.stack([y - (y - mean) / unexplained, variance / unexplained])


def _few_of_each(groups: Tensor, generator: torch.Generator) -> Tensor:
    """Return as few rows of each group as will do. From all of them, the kernel would learn to tell groups apart."""
    order = permutation(len(groups), groups.device, generator)
    ordered, by_group = groups[order].sort(stable=True)
    rank = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return order[by_group][rank < _MIN_KERNEL_ROWS / (ordered[-1] + 1)]


def _moments(model: DEKL, x: Tensor) -> Tensor:
    predictor = Predictor(model)
    return join_rows((torch.stack(predictor(rows)) for rows in x.split(CHUNK_SIZE)), len(x))
