"""Regression for choosing experiments: often few rows and no noise, in a known search space."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._tables import Calendar
from .._weights import FullRank
from ..models import DEKL, LEAST_NOISE, from_weights
from ._encoding import Encoding
from ._folds import Folds
from ._fourier_block import Block, leave_one_out
from ._members import NUM_MEMBERS, Settings, held_out_means
from ._regression import assemble, fit_members, in_units, squared_error
from ._scales import are_close, extremes, moments
from ._search_prior import NoisyTargets, fit_search_prior
from ._space import Space

# The noise of an outcome that was guessed, and of one that was not measured, in variances of the outcome. The second is
# not endless, because it enters the evidence, whose optimiser stops at a relative gain.
_GUESS_NOISE, _MISSING_NOISE = 0.25, 1e12
# Scales that were fitted to few rows suit those rows too well, so variances grow by this number over the rows.
_MARGIN_ROWS = 15
# Fewer rows than this cannot show that the members do better than the prior.
_MIN_ROWS_FOR_MEMBERS = 100
# The prior's share of the mixture. An even one leaves it to the observations how much of the members' trend to keep.
_EVEN_SHARE, _WHOLE_SHARE = 0.5, 1 - 1e-9
# The first estimate of the nugget is too low where the features nearly interpolate the rows.
_NUGGET_ROUNDS = 2


class SearchFit(NamedTuple):
    """A posterior, with what later observations need to know. All is in the outcomes' own units.

    Attributes:
        model: The posterior.
        noise: The variance of a new observation, ``(T,)``.
        nugget: The variance that the features cannot follow, to add to a noise that the user gives: ``(T,)``.
        center: The outcomes' means, ``(T,)``.
        scale: The outcomes' deviations, ``(T,)``.
    """

    model: DEKL
    noise: Tensor
    nugget: Tensor
    center: Tensor
    scale: Tensor


def fit_for_search(
    x: Tensor, y: Tensor, variances: Tensor, is_guess: Tensor, space: Space, settings: Settings
) -> SearchFit:
    """Fit float64 points ``(N, D)`` to outcomes ``(N, T)`` with these noise variances. NaN in either means unknown.

    Unlike the regressor's, this Fourier block joins as a prior and sees the rows afterwards. It then corrects the
    members, so the mean passes through noise-free observations. Outcomes that are only guesses get more noise.
    """
    is_missing, is_learned, is_flat = y.isnan(), variances.isnan(), are_close(*extremes(y))
    center, scale = _units(y, variances.nan_to_num(), is_flat)
    given = (variances.nan_to_num() / scale.square() + _GUESS_NOISE * is_guess).masked_fill(is_missing, _MISSING_NOISE)
    outcomes = NoisyTargets(((y - center) / scale).nan_to_num(), given, is_learned)
    encoding = Encoding(Calendar(x.size(-1), []), [0] * x.size(-1), space.encoder, space.encoder(x), {})

    prior = fit_search_prior(space, encoding.inputs, outcomes, is_flat, settings.generator)
    margin = 1 + _MARGIN_ROWS / (~is_missing).sum(0).double()
    block = prior.block(space, margin, settings.generator)
    learned, nugget = margin * prior.noise, torch.full_like(scale, LEAST_NOISE)
    model = in_units(encoding.calendar, nn.Sequential(space.encoder, block.network), block.weights, center, scale)

    if len(x) >= _MIN_ROWS_FOR_MEMBERS and not is_flat.all():
        nugget, block_error = _check_block(block, encoding.inputs, outcomes, learned)
        members, error = _try_members(encoding, outcomes, settings)
        if (is_better := (error < block_error) & ~is_flat).any():
            learned = torch.where(is_better, learned.minimum(error), learned)
            unexplained = error - _mean(outcomes.noise(learned), _is_plain(outcomes))
            nugget = torch.where(is_better, unexplained.clamp_min(LEAST_NOISE), nugget)
            share = torch.full_like(scale, _WHOLE_SHARE).masked_fill(is_better, _EVEN_SHARE)
            # Widened, so that its share of the mixture has the covariance of the prior itself.
            widened = FullRank(block.weights.mean, block.weights.scale_tril / share.sqrt()[:, None, None])
            model = assemble(encoding, members, block._replace(weights=widened), share, center, scale)

    noise = outcomes.noise(learned) + nugget
    model = model.condition(x, center + scale * outcomes.values, noise=noise * scale.square())
    typical_noise = _mean(noise, ~is_missing & ~is_guess)
    nugget = nugget.masked_fill(is_learned.all(0), LEAST_NOISE)  # It cannot be told from a noise that was learned.
    return SearchFit(model, typical_noise * scale.square(), nugget * scale.square(), center, scale)


def _units(y: Tensor, variances: Tensor, is_flat: Tensor) -> tuple[Tensor, Tensor]:
    """Return each outcome's centre and scale, in which a very noisy row counts for little."""
    typical_variance = variances.masked_fill(y.isnan(), torch.nan).nanmedian(0).values
    typical_square = (y - y.nanmedian(0).values).square().nanmedian(0).values + typical_variance
    weights = torch.where(typical_square > 0, typical_square / (typical_square + variances), 1)
    by_outcome = [moments(values[:, None], weight) for values, weight in zip(y.mT, weights.mT, strict=True)]
    center, stddev = map(torch.cat, zip(*by_outcome, strict=True))
    # Equal outcomes have no spread. Their size stands in for it until one differs.
    stddev = torch.where(is_flat, center.abs().masked_fill(center == 0, 1), stddev)
    noise = _mean(weights * variances, ~y.isnan()) / _mean(weights, ~y.isnan())
    return center, stddev.maximum(noise.sqrt())


def _check_block(block: Block, inputs: Tensor, outcomes: NoisyTargets, learned: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variance that the block's finitely many features cannot follow, and its error on unseen rows."""
    priors = [from_weights(block.network, weights).eval() for weights in block.weights.unbind(0)]
    nugget, is_plain = torch.full_like(learned, LEAST_NOISE), _is_plain(outcomes)
    for _ in range(_NUGGET_ROUNDS):
        noise = outcomes.noise(learned) + nugget
        by_outcome = [
            leave_one_out(prior.condition(inputs, values, noise=own), inputs, values, own)
            for prior, values, own in zip(priors, outcomes.values.mT, noise.mT, strict=True)
        ]
        mean, variance = torch.stack(by_outcome, dim=-1)
        squares = (outcomes.values - mean).square()
        # An average that is weighted by precision, since the quiet rows show a nugget best.
        excess = _mean(squares / (variance + noise) - 1, is_plain) / _mean(1 / noise, is_plain)
        nugget = (nugget + excess).clamp_min(LEAST_NOISE)
    return nugget, _mean(squares, is_plain)


def _try_members(encoding: Encoding, outcomes: NoisyTargets, settings: Settings) -> tuple[DEKL, Tensor]:
    """Return the members, and the mean squared error ``(T,)`` of their average on unseen rows."""
    inputs, is_plain = encoding.inputs, _is_plain(outcomes)
    folds = Folds.draw(inputs.new_ones(len(inputs)), NUM_MEMBERS, settings.generator)
    targets = outcomes.values.masked_fill(~is_plain, torch.nan)
    members = fit_members(encoding, targets, folds, settings)
    outputs, targets = held_out_means(members, inputs, folds), targets[folds.held_out]
    totals = [
        squared_error(output[None], target[:, None], folds) for output, target in zip(outputs, targets.mT, strict=True)
    ]
    return members, torch.stack(totals) / is_plain.double().mean(0)


def _is_plain(outcomes: NoisyTargets) -> Tensor:
    """Which outcomes are neither missing nor lost in their noise, and so can train and judge the members."""
    typical = outcomes.given.masked_fill(outcomes.given >= _MISSING_NOISE, torch.nan).nanmedian(0).values
    return outcomes.given <= 1 + typical


def _mean(values: Tensor, is_counted: Tensor) -> Tensor:
    return values.masked_fill(~is_counted, torch.nan).nanmean(0)
