"""The surrogate's posterior, for choosing experiments: often few rows and no noise, in a known search space.

    y = f(x) + ε,    Var ε = the given or learned noise + a nugget

The prior of f is that of ``_search_prior``. It is mixed with a cross-fit's members if they predict held-out rows
better, by a margin that vanishes as the rows grow. The nugget is the variance that finitely many features cannot
follow. The result is conditioned on all the rows in closed form.
"""

import torch
from torch import Tensor, nn

from .._data.copies import label_copies
from .._data.folds import NUM_FOLDS, Folds
from .._utils.scales import are_close, extremes, lower_median, moments
from .._weights import KNOWN, BlocksPlusLowRank, Gaussian, Ridge, mix
from ..inference import MEAN, Members, Problem, average, squared_error, train_on_real_targets
from ..learners import Concatenated
from ..models import DEKL, LEAST_NOISE
from ..sklearn import Calendar, Settings, member_network
from ._networks import SearchNetwork
from ._record import OutcomeRecord
from ._related import RelatedPrior
from ._search_prior import Block, NoisyTargets, fit_search_prior
from ._space import Space

# The noise of an outcome that was imputed, and of one that was not measured, in variances of the outcome. The second is
# not infinite, because it enters the evidence, whose optimiser stops at a relative gain.
_IMPUTED_NOISE, _MISSING_NOISE = 0.25, 1e12
# Scales that were fitted to few rows suit those rows too well, so variances grow by this number over the rows.
_MARGIN_ROWS = 15
# Held-out errors of few rows mislead, so they count for the part 1 - (this / rows)². Up to this many they count for
# nothing, and need not be measured.
_FEW_ROWS = 50
# The prior's share of the mixture. An even one leaves it to the observations how much of the members' trend to keep.
_EVEN_SHARE, _WHOLE_SHARE = 0.5, 1 - 1e-9


def fit_for_search(
    x: Tensor,
    y: Tensor,
    variances: Tensor,
    is_imputed: Tensor,
    space: Space,
    related: RelatedPrior | None,
    settings: Settings,
) -> tuple[DEKL, Tensor, OutcomeRecord]:
    """Fit float64 points ``(N, D)`` to outcomes ``(N, T)`` with these noise variances. NaN in either means unknown.

    Unlike the regressor's, this kernel block joins as a prior and sees the rows afterwards. It then corrects the
    members, so the mean passes through noise-free observations. Imputed outcomes get more noise.

    Returns:
        The posterior, the variance ``(T,)`` of a new observation, and the record, all in the outcomes' own units.
    """
    is_missing, is_learned, is_flat = y.isnan(), variances.isnan(), are_close(*extremes(y))
    center, scale = _center_and_scale(y, variances.nan_to_num(), is_flat)
    if related is not None:  # It is the better guess at the scale of outcomes that are all equal so far.
        scale = related.scale.where(is_flat & related.scale.isfinite(), scale)
    given = variances.nan_to_num() / scale.square() + _IMPUTED_NOISE * is_imputed
    given = given.masked_fill(is_missing, _MISSING_NOISE)
    outcomes = NoisyTargets(((y - center) / scale).nan_to_num(), given, is_learned)
    inputs = space.encoder(x)

    observed = outcomes.values
    prior, loss = fit_search_prior(space, inputs, outcomes, is_flat, None, settings.generator)
    if related is not None:  # Earlier campaigns count unless the observations are less probable with them.
        residuals = outcomes._replace(values=(observed - related.mean(inputs).detach()) * ~is_missing)
        informed, informed_loss = fit_search_prior(space, inputs, residuals, is_flat, related, settings.generator)
        if informed_loss < loss or is_flat.all():
            prior, outcomes = informed, residuals
    margin = 1 + _MARGIN_ROWS / (~is_missing).sum(0).double()
    block = prior.block(space, inputs, margin, settings.generator)
    learned, nugget = margin * prior.noise, torch.full_like(scale, LEAST_NOISE)
    network = block.network
    weights: Gaussian = block.weights

    shrinkage = 1 - (_FEW_ROWS / len(x)) ** 2
    if shrinkage > 0 and not is_flat.all():
        measured_nugget, block_error = _nugget_and_error(block, inputs, outcomes, learned)
        nugget = nugget.lerp(measured_nugget, shrinkage)
        folds = Folds.draw(inputs.new_ones(len(inputs)), NUM_FOLDS, settings.generator, groups=label_copies(x, y))
        untrained = member_network(inputs, {}, 2 * y.size(-1), settings)
        problem = Problem([untrained], inputs.float(), nn.Sequential(), folds, settings.schedule, settings.generator)
        members, error = _fit_members(problem, outcomes)
        if (is_better := (error < shrinkage * block_error) & ~is_flat).any():
            learned = torch.where(is_better, learned.minimum(error), learned)
            unexplained = error - _masked_mean(outcomes.noise(learned), _is_reliable(outcomes))
            nugget = torch.where(is_better, unexplained.clamp_min(LEAST_NOISE), nugget)
            share = torch.full_like(scale, _WHOLE_SHARE).masked_fill(is_better, _EVEN_SHARE)
            # Whatever its share, the prior keeps its own covariance.
            of_members = average([each.unbind(1)[MEAN] for each in members.weights()])
            weights = mix([of_members, weights.widened(1 / share)], torch.stack([1 - share, share]))
            network = problem.joined_with([network])

    if prior.related is not None:
        known = torch.eye(y.size(-1)).to(y)
        network = Concatenated([network, prior.related.mean])
        weights = BlocksPlusLowRank.of(weights).followed_by(known, torch.full_like(known, KNOWN))
    features = nn.Sequential(space.encoder, network.double())
    model = SearchNetwork.model_in_target_units(Calendar(x.size(-1), []), features, weights, center, scale)
    noise = outcomes.noise(learned) + nugget
    model = model.condition(x, center + scale * observed, noise=noise * scale.square())
    typical_noise = _masked_mean(noise, ~is_missing & ~is_imputed)
    typical_noise = typical_noise.nan_to_num(LEAST_NOISE)  # Every run may have failed.
    nugget = nugget.masked_fill(is_learned.all(0), LEAST_NOISE)  # It cannot be told from a noise that was learned.
    return model, typical_noise * scale.square(), OutcomeRecord(center, scale, nugget * scale.square(), is_flat)


def _center_and_scale(y: Tensor, variances: Tensor, is_flat: Tensor) -> tuple[Tensor, Tensor]:
    """Return each outcome's centre and scale, in which a very noisy row counts for little."""
    typical_variance = lower_median(variances.masked_fill(y.isnan(), torch.nan))
    typical_square = lower_median((y - lower_median(y)).square()) + typical_variance
    weights = torch.where(typical_square > 0, typical_square / (typical_square + variances), 1)
    by_outcome = [moments(values[:, None], weight) for values, weight in zip(y.mT, weights.mT, strict=True)]
    center, stddev = map(torch.cat, zip(*by_outcome, strict=True))
    # Equal outcomes have no spread. Their size stands in for it until one differs.
    stddev = torch.where(is_flat, center.abs().masked_fill(center == 0, 1), stddev)
    noise = _masked_mean(weights * variances, ~y.isnan()) / _masked_mean(weights, ~y.isnan())
    return center, stddev.maximum(noise.sqrt())


def _nugget_and_error(block: Block, inputs: Tensor, outcomes: NoisyTargets, learned: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variance that the block's finitely many features cannot follow, and its error on unseen rows.

    The variance that the landmarks miss is the first guess, which the leave-one-out residuals correct.
    """
    guess, is_reliable = block.missed + LEAST_NOISE, _is_reliable(outcomes)
    noise = outcomes.noise(learned) + guess
    design = block.network(inputs) * block.weights.stddev[:, None] * noise.mT.rsqrt()[..., None]  # (T, N, F)
    root = design @ Ridge(design).inverse_root
    whitened = (outcomes.values * noise.rsqrt()).mT[..., None]
    residuals = (whitened - root @ (root.mT @ whitened)).squeeze(-1).mT
    # Left out, a row's residual and its variance both grow by 1 / (1 - leverage).
    unexplained = (1 - root.square().sum(-1).mT).clamp_min(torch.finfo(noise.dtype).eps)
    squares, variance = noise * (residuals / unexplained).square(), noise / unexplained
    # An average that is weighted by precision, since the quiet rows show a nugget best.
    excess = _masked_mean(squares / variance - 1, is_reliable) / _masked_mean(1 / noise, is_reliable)
    return (guess + excess).clamp_min(LEAST_NOISE), _masked_mean(squares, is_reliable)


def _fit_members(problem: Problem, outcomes: NoisyTargets) -> tuple[Members, Tensor]:
    """Return the members, and the mean squared error ``(T,)`` of their average on unseen rows."""
    is_reliable, folds = _is_reliable(outcomes), problem.folds
    targets = outcomes.values.masked_fill(~is_reliable, torch.nan)
    members = train_on_real_targets(problem, targets)
    by_outcome = zip(members.held_out(folds)[0].unbind(1), targets[folds.held_out].unbind(1), strict=True)
    return members, torch.stack([squared_error(*each, folds) for each in by_outcome]) / is_reliable.double().mean(0)


def _is_reliable(outcomes: NoisyTargets) -> Tensor:
    """Which outcomes are neither missing nor much noisier than the others, and so can train and judge the members."""
    typical = lower_median(outcomes.given.masked_fill(outcomes.given >= _MISSING_NOISE, torch.nan))
    return outcomes.given <= 1 + typical


def _masked_mean(values: Tensor, is_counted: Tensor) -> Tensor:
    return values.masked_fill(~is_counted, torch.nan).nanmean(0)
