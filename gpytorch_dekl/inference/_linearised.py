"""The posterior of a refinement: of a trained network's tangent and a kernel block together.

Three models predict the held-out rows: the kernel block alone, both blocks, and the network as it was trained. The
calibration pools their means. The covariance is that of both blocks. Far from the data the three part ways, and no row
can show which is right, so for real targets their disagreement is added to it. Labels fall back on their base rates
there instead, and under the link of counts a wider latent function would raise the mean.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._data.groups import few_of_each
from .._utils.memory import CHUNK_SIZE
from .._utils.random import permutation, seeded
from .._weights import BlocksPlusLowRank, Gaussian, Ridge, scatter
from ..likelihoods import LikelihoodParameters, Response
from ..models import Design, KernelFeatures, Posterior, Prior, store
from ..training import HeldOut, calibrate
from ._hyperparameters import Sample, fit_posterior
from ._kernel_block import GivenKernel, fit_kernel_block

# Enough draws of targets that their own chance does not move a calibration. They hold the reference's doubt already,
# so together they count as a few hundred rows.
_NUM_DRAWS, _DRAW_WEIGHT = 2000, 0.1
# The rows that a network has learned from would ask for so wide a prior on its tangent that it fits their noise again.
# If there are no others, the tangent has this part of its first variance.
_UNCHECKED_SHARE = 0.01
# The tangent spans the network's outputs. It is fitted to them to within about this part of a latent function's unit.
_NETWORK_ERROR = 0.01


class Tables(NamedTuple):
    """What one pass over N rows leaves.

    Attributes:
        linear: The linear block, with a prior variance of about 1, and then a constant.
        columns: What the kernel reads.
        raw: Columns that owe nothing to the network, if those do and no rows were held out. Else there are none.
        trained: The network's outputs, ``(N, L)``.
        known: The known mean, ``(N, L)``.
        y: The packed targets.
    """

    linear: Tensor
    columns: Tensor
    raw: Tensor
    trained: Tensor
    known: Tensor
    y: Tensor


class Refinement(NamedTuple):
    """f = known + factor·(trained - known) + constant + Φa, where Φ is a rotation of the linear and kernel blocks."""

    kernel_block: KernelFeatures
    rotation: Tensor
    weights: Gaussian
    factor: Tensor
    constant: Tensor


def infer(
    tables: Tables,
    is_held_out: Tensor,
    groups: Tensor | None,
    response: Response,
    generator: torch.Generator,
    *,
    kernel: GivenKernel | None,
    has_network: bool,
    saw_held_out: bool,
    keep_mean: bool,
) -> Refinement:
    """Return the calibrated posterior, and leave its parameters in the likelihood.

    Args:
        tables: The rows.
        is_held_out: Which of them calibrate, ``(N,)``. They shape no feature here, but do join the posterior.
        groups: Each row's, if rows are not independent. The held-out ones are then left out all together.
        response: Of a float64 likelihood.
        generator: The source of all draws.
        kernel: That of the columns, in place of the Matérn.
        has_network: Whether there are trained outputs, and not only features.
        saw_held_out: Whether the network may have learned from the held-out rows too.
        keep_mean: Whether the mean stays the network's.
    """
    trained, known, y = (
        part.to(is_held_out.device, torch.float64) for part in (tables.trained, tables.known, tables.y)
    )
    order, ones = permutation(len(y), y.device, generator), torch.ones_like(y[:, :1])
    held_out, num_linear = order[is_held_out[order]], tables.linear.size(-1)
    fitted = few_of_each(order[~is_held_out[order]], groups)[: 4 * CHUNK_SIZE]
    sample = Sample.of(few_of_each(held_out, groups), fitted)
    fitted = fitted if len(fitted) else held_out[:CHUNK_SIZE]
    left_out = partial(_left_out, numbers=held_out, groups=groups)
    center, unit = response.units(y, known, ones)
    likelihood = LikelihoodParameters(response, unit)

    def on_kernel_block(columns: Tensor, given: GivenKernel | None = None) -> tuple[KernelFeatures, Posterior]:
        design = Design(columns, ones, known + center, y, ones)
        return fit_kernel_block(design, likelihood, sample, fitted, generator, given=given)

    # The two posteriors.
    block, alone = on_kernel_block(tables.columns, kernel)
    reference = on_kernel_block(tables.raw)[1] if tables.raw.size(-1) else alone  # It owes nothing to the network.
    linear_share = _UNCHECKED_SHARE if saw_held_out and has_network else 1
    both = _with_linear_block(
        tables.linear, alone, linear_share, reference.prior.parameters, None if saw_held_out else sample
    )

    # The calibration, on each held-out row as it is predicted without itself.
    rows = left_out(both)
    of_network = trained[None, held_out[:CHUNK_SIZE]] - rows.offset
    rows = rows._replace(means=torch.cat([left_out(alone).means, rows.means, of_network]))
    candidates = _candidates(rows, both.prior, has_network=has_network, saw_held_out=saw_held_out, keep_mean=keep_mean)
    rows = rows._replace(means=torch.tensordot(candidates, rows.means, dims=1))
    if saw_held_out and len(held_out):
        rows = _with_drawn_targets(rows, reference, left_out(reference))
    may_disagree = len(candidates) > 1 and response.is_real
    if may_disagree:
        rows = rows._replace(own_variances=torch.zeros_like(rows.means))
    calibration = calibrate(rows, likelihood, both.prior.parameters, keep_mean=keep_mean)

    # The weights that have the calibrated moments.
    of_alone, of_both, factor = candidates.mT @ (calibration.sharpness * calibration.shares)[:, 0]  # (L,) each
    by_latent = *both.shape, 1
    modes = [pad(alone.mode, (num_linear, 0)), both.mode]
    mode = of_alone.view(by_latent) * modes[0] + of_both.view(by_latent) * modes[1]
    block.exponent = both.prior.exponent
    rotation, weights = both.as_gaussian(mode, block.spread.out_features, is_scaled=True)
    weights = weights.widened(calibration.factor)
    if may_disagree:
        modes += [_as_weights(trained, both, num_linear, sample.rows)] if has_network else []
        means = [both.as_gaussian(each, block.spread.out_features, is_scaled=True)[1].mean for each in modes]
        disagreement = scatter(torch.stack(means, dim=-1), calibration.shares[:, 0])
        weights = BlocksPlusLowRank.of(weights).with_factor(disagreement)
    # The latent functions share the features, which carry the largest unit.
    weights = weights.times(unit / unit.max())
    center = center + response.mean_less_mode(rows.y, *calibration.moments(rows))
    return Refinement(block, unit.max() * rotation, weights, factor, (1 - factor) * center + calibration.bias)


def _candidates(rows: HeldOut, prior: Prior, *, has_network: bool, saw_held_out: bool, keep_mean: bool) -> Tensor:
    """Return the S means that the calibration may pool, as combinations ``(S, 3)`` of the three models' in ``rows``."""
    alone, both, network = torch.eye(3).to(rows.y)
    if keep_mean:
        return network[None]
    candidates = torch.stack([alone, both, network] if has_network else [alone, both])
    if not saw_held_out:
        return candidates
    # Rows that the network has seen can only show that it is bad. It gets half of the share that they ask for.
    asked = calibrate(rows._replace(means=rows.means[1 : len(candidates)]), prior.likelihood, prior.parameters)
    return (both + asked.shares.mean(-1).mT @ candidates[1:]) / 2


def _with_linear_block(
    linear: Tensor, alone: Posterior, share: float, parameters: Tensor, sample: Sample | None
) -> Posterior:
    """Add the block. Its variance starts at a share of the kernel block's, and moves if a sample can judge it."""
    design, prior, device = alone.design, alone.prior, parameters.device
    by_chunk = zip(linear.split(CHUNK_SIZE), design.features.split(CHUNK_SIZE), strict=True)
    [features] = store([torch.cat([part.to(device) for part in parts], dim=-1)] for parts in by_chunk)
    design, sizes = design._replace(features=features), [linear.size(-1), design.features.size(-1)]

    # A smooth kernel may have far more variance than the targets do, which a linear block has no use for.
    of_linear = prior.variances.clamp_max(1) if alone.response.is_real else prior.variances
    first = Prior.of(
        prior.likelihood, design.y, sizes, torch.cat([share * of_linear, prior.variances], dim=-1), parameters
    )
    first, start = first._replace(exponent=prior.exponent), pad(alone.mode, (sizes[0], 0))
    if sample is None:
        return Posterior(design, first, start)
    # Rows near the data cannot ask for what a gap needs, so the kernel block keeps the variance that it has alone.
    return fit_posterior(design, first, sample, least=pad(prior.variances, (1, 0)), start=start)


def _as_weights(trained: Tensor, both: Posterior, num_linear: int, numbers: Tensor) -> Tensor:
    """Return the weights, shaped like a mode, under which the linear block gives the network's outputs at some rows."""
    rows = both.design.take(numbers)
    targets = (trained[numbers] - rows.offset) / both.unit
    weights, _ = Ridge(rows.features[:, :num_linear] / _NETWORK_ERROR).solve(targets / _NETWORK_ERROR)
    return pad(weights.mT, (0, both.mode.size(-1) - num_linear)).view_as(both.mode)


def _left_out(posterior: Posterior, numbers: Tensor, groups: Tensor | None) -> HeldOut:
    """Predict the first of these rows without them. One Newton step is too rough under a shared covariance."""
    first = numbers[:CHUNK_SIZE]
    if posterior.is_exact and groups is None:
        mean, variance = posterior.leave_one_out(first)
    else:
        mean, variance = posterior.leave_out(numbers, first)
    _, _, offset, y, weight = posterior.design
    rows = HeldOut(mean[None], variance, offset[first], y[first], weight[first])
    return rows if groups is None else rows._replace(num_groups=len(groups[first].unique()))


def _with_drawn_targets(rows: HeldOut, reference: Posterior, own: HeldOut) -> HeldOut:
    """Put draws from the calibrated reference in place of targets that the network has seen. It is then no surer."""
    mean, variance = calibrate(own, reference.prior.likelihood, reference.prior.parameters).moments(own)
    again = torch.arange(len(mean), device=mean.device).repeat(-(-_NUM_DRAWS // len(mean)))
    with seeded(0, mean.device):
        y = reference.response.sample(rows.y[again], torch.normal(mean[again], variance[again].sqrt()))
    return HeldOut(rows.means[:, again], rows.variance[again], rows.offset[again], y, rows.weight[again] * _DRAW_WEIGHT)
