"""The support of a target, and the transformation under which its noise is nearest to Gaussian.

    y = clamp(round(warp(z))),    z ~ N(f(x), σ²)

The candidates fit y itself, its square root, its logarithm, or the normal scores of its ranks. The pilot regression's
leave-one-out pinball loss chooses among them. A mass on a bound is a censored z, as in a Tobit model, and stochastic EM
imputes it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._utils.privacy import MIN_CELL, cell_means, roughly
from ..._utils.random import fill_uniform
from ..._utils.scales import are_close
from .._columns.table import Table
from .curves import MonotoneCurve, even_knots
from .outcomes import Outcome
from .pilot import PilotRidge

# A curve through ranks needs two cells of rows. Fewer rows could also be all positive or all whole by chance.
MIN_ROWS_FOR_SHAPE = 2 * MIN_CELL
# An extreme value is a mass if it has this share of all rows, and this many times the next value's.
_MASS_SHARE, _MASS_RATIO = 0.01, 3
# Larger whole numbers are amounts, for which the rounding does not matter.
_MAX_COUNT = 10_000
# A less plain warp must lower the pilot's pinball loss by this part, and by this many standard errors. On many
# rows a tiny gain is significant, but the pilot is rough, and a needless warp spoils a sum of effects for the networks.
_MIN_GAIN, _MIN_ERRORS = 0.01, 2.5
# Of stochastic EM, which draws the latent values behind a count or a mass.
EM_ROUNDS = 8
# The quantiles that judge a warp. Further ones would rest on a few rows.
_LEVELS = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)


class LatentTarget(NamedTuple):
    """One target, ready to be fitted with Gaussian noise.

    Attributes:
        values: The latent values ``(N,)``. Behind a mass they are drawn.
        outcome: What turns them back into the target. Its residual is Gaussian so far.
        is_latent: Whether they are other than the target itself.
        has_mass: Whether some were drawn.
    """

    values: Tensor
    outcome: Outcome
    is_latent: bool
    has_mass: bool


def latent_target(y: Tensor, table: Table, pilot: PilotRidge, generator: torch.Generator) -> LatentTarget:
    """Choose the warp under which the pilot's quantiles do best, for targets ``(N,)`` that may hold NaN."""
    is_known = table.is_measurement & ~y.isnan()
    known = y[is_known]
    if len(known) < MIN_ROWS_FOR_SHAPE or are_close(known.min(), known.max()):
        return LatentTarget(y, Outcome(1).to(y.device), is_latent=False, has_mass=False)

    outcome, has_mass = _support(y.masked_fill(~is_known, torch.nan), table)
    if has_mass:  # The identity will be bent beside the mass, so its knots must span the data.
        knots = even_knots(known.mean() - 4 * known.std(), known.mean() + 4 * known.std())
        outcome.warp = MonotoneCurve.through(knots, knots)
    identity, sample = outcome.warp, y[pilot.rows]
    best = _score_warp(identity, outcome, sample, has_mass, pilot, generator)
    for warp in _warps(known, y[table.one_of_each_group(is_known)], outcome, generator):
        trial = _score_warp(warp, outcome, sample, has_mass, pilot, generator)
        gain = best.losses - trial.losses
        if gain.mean() > max(_MIN_GAIN * best.losses.mean(), _MIN_ERRORS * gain.std() / len(gain) ** 0.5):
            best = trial
    outcome.warp = best.warp
    values = y if best.warp is identity else best.warp.invert(y[None])[0][0]
    if has_mass:
        values = _impute_censored(outcome, y, values, pilot.predict_all(best.values), best.stddev, generator)
    return LatentTarget(values, outcome, is_latent=has_mass or best.warp is not identity, has_mass=has_mass)


def pinball_loss(y: Tensor, quantiles: Tensor, levels: Tensor) -> Tensor:
    """Return each row's mean loss, for targets ``(N,)`` and quantiles ``(..., N, Q)``."""
    errors = y[:, None] - quantiles
    return torch.maximum(levels * errors, (levels - 1) * errors).mean(-1)


class _ScoredWarp(NamedTuple):
    """A warp, and at the pilot's rows its latent values, their residuals' deviation, and each row's loss."""

    warp: MonotoneCurve
    values: Tensor
    stddev: Tensor
    losses: Tensor


def _score_warp(
    warp: MonotoneCurve, outcome: Outcome, y: Tensor, has_mass: bool, pilot: PilotRidge, generator: torch.Generator
) -> _ScoredWarp:
    """Alternate between fitting the latent values and drawing those behind a mass, which is stochastic EM."""
    outcome.warp = warp
    values = warp.invert(y[None])[0][0]
    for rounds_left in reversed(range(EM_ROUNDS if has_mass else 1)):
        mean = pilot.leave_one_out(values)
        stddev = (values - mean).square().mean().sqrt()
        if rounds_left:
            values = _impute_censored(outcome, y, values, mean, stddev, generator)
    levels = y.new_tensor(_LEVELS)
    quantiles = outcome(mean[None, :, None], stddev, torch.special.ndtri(levels)[None, None])[0]
    return _ScoredWarp(warp, values, stddev, pinball_loss(y, quantiles, levels))


def _impute_censored(
    outcome: Outcome, y: Tensor, values: Tensor, mean: Tensor, stddev: Tensor, generator: torch.Generator
) -> Tensor:
    drawn = mean + stddev * outcome.residuals(mean[None], stddev, y[None], generator)[0]
    return torch.where((y == outcome.lower) | (y == outcome.upper), drawn, values)


def _support(y: Tensor, table: Table) -> tuple[Outcome, bool]:
    """Return an outcome with the bounds and the rounding, and whether a bound holds a mass."""
    outcome, (values, counts) = Outcome(1).to(y.device), y[~y.isnan()].unique(return_counts=True)
    has_mass = False
    for bound, sign, end, neighbour in ((outcome.lower, 1, 0, 1), (outcome.upper, -1, -1, -2)):
        is_frequent = counts[end] >= max(MIN_CELL, _MASS_SHARE * counts.sum().item())
        stands_out = len(values) == 2 or counts[end] >= _MASS_RATIO * counts[neighbour]
        if is_frequent and (values[end] == 0 or (stands_out and _are_unrelated(table.take(y == values[end])))):
            bound.copy_(values[end])
            has_mass = True
        elif sign * values[end] >= 0:
            bound.zero_()
        elif values[0] >= 0 and values[-1] <= 1:  # A fraction.
            bound.fill_(1)
    outcome.rounding.fill_(values.equal(values.round()) and values.abs().max().item() <= _MAX_COUNT)
    return outcome, has_mass


def _are_unrelated(rows: Table) -> bool:
    """Replicates that tie show no bound. And a bound is stored, so it must not be one group's value."""
    return len(rows.x.nan_to_num().unique(dim=0)) >= MIN_CELL and len(rows.groups.unique()) > 1


def _warps(y: Tensor, of_groups: Tensor, outcome: Outcome, generator: torch.Generator) -> Iterator[MonotoneCurve]:
    """Yield the square root and the logarithm for a target that is never negative, and then the ranks.

    The ranks are those of one target of each group, as their curve would store the values of a large one.
    """
    if y.min() >= 0:
        least, most = roughly(cell_means(y.sort().values)[[0, -1]])
        # The curves reach well past the data, so that a trend can leave it.
        roots = even_knots(least.sqrt() / 2, 1.5 * most.sqrt())
        yield MonotoneCurve.through(roots, roots.square())
        shift = roughly(cell_means(y[y > 0].sort().values, max_cells=10)[0]) if y.min() == 0 else 0
        logs = even_knots((least + shift).log() - 1, (most + shift).log() + 1)
        yield MonotoneCurve.through(logs, logs.exp() - shift)

    is_inside = (of_groups > outcome.lower) & (of_groups < outcome.upper)
    inside = of_groups[is_inside]
    if len(inside.unique()) > 2 and len(inside) >= MIN_ROWS_FOR_SHAPE:
        spread = inside + outcome.rounding * fill_uniform(torch.empty_like(inside), -0.5, 0.5, generator)
        ranks = (of_groups <= outcome.lower).sum() + 0.5 + torch.arange(len(inside)).to(y)
        yield curve_of_ranks(torch.special.ndtri(ranks / len(of_groups)), spread.sort().values)


def curve_of_ranks(scores: Tensor, values: Tensor) -> MonotoneCurve:
    """Return the curve through sorted values at their normal scores. Beyond them it is as steep as in the middle."""
    scores, values = cell_means(scores), cell_means(values)
    inner = even_knots(scores[0], scores[-1], MonotoneCurve.NUM_KNOTS - 2)
    right = torch.searchsorted(scores, inner).clamp(1, len(scores) - 1)
    part = (inner - scores[right - 1]) / (scores[right] - scores[right - 1])
    heights = values[right - 1].lerp(values[right], part)
    rises, step = heights.diff(), inner[1] - inner[0]
    first, last = (max(ends.mean(), rises.median()) for ends in (rises[:3], rises[-3:]))
    heights = torch.cat([heights[:1] - first, heights, heights[-1:] + last])
    return MonotoneCurve.through(even_knots(inner[0] - step, inner[-1] + step), heights)
