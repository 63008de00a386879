"""From observations to a surrogate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.scales import extremes
from ..sklearn import Settings
from ._exploration import fit_for_search
from ._failures import failure_signs
from ._likelihoods import likelihood_of
from ._observations import check_observations, check_valid_range, check_variances
from ._related import fit_related
from ._space import Space
from ._surrogate import DEKLSurrogate


@torch.inference_mode(False)
def fit_surrogate(
    train_X: Tensor,
    train_Y: Tensor,
    *,
    train_Yvar: Tensor | None = None,
    bounds: Tensor | None = None,
    cat_dims: Sequence[int] | None = None,
    related: Sequence[tuple[Tensor, Tensor]] | None = None,
    valid_range: Tensor | tuple[float, float] | None = None,
    hidden_sizes: Sequence[int] | None = None,
    num_steps: int | None = None,
) -> DEKLSurrogate:
    """Fit a surrogate to observations in any units.

    Its prior is a Matérn kernel and a bowl, with the scales that the observations make most probable. Small DEKL models
    join it if they predict held-out rows better, which takes more than 50 observations to show. The result is
    conditioned on the observations. It draws one seed from torch's global generator.

    Args:
        train_X: The points, ``(n, d)``.
        train_Y: Their outcomes, ``(n, m)``. NaN means not measured.
        train_Yvar: The variances of their noise, ``(n, m)``. By default, and where it is NaN, they are learned.
        bounds: The lower and upper ends of the search space, ``(2, d)``. The default is a box with the points' means
            and deviations.
        cat_dims: The columns that hold levels with no order, coded as whole numbers.
        related: The points and outcomes of earlier campaigns with the same columns, such as of other substrates. Their
            outcomes may have any offset and scale. They join the prior as far as they predict one another, and not at
            all if the observations speak against them.
        valid_range: The least and the largest outcome that is a measurement: ``(low, high)``, or ``(2, m)``. The ends
            may be infinite. Any value beyond them, also in ``related`` and in later observations, marks a failed run.
            By default only a power of ten or a number of nines does, from 999 on and far from all other values, such
            as -1e6 or -999. That comes with a warning.
        hidden_sizes: The widths of each learner's hidden layers. The default follows n.
        num_steps: The learners' training steps. The default follows n.

    Returns:
        A surrogate with no transforms: its ``model`` and ``likelihood`` are in the units of the observations.

    Example:
        >>> train_X = torch.rand(10, 2, dtype=torch.float64)
        >>> surrogate = fit_surrogate(train_X, train_X.sum(-1, keepdim=True), bounds=torch.tensor([[0.0, 0], [1, 1]]))
        >>> round(surrogate.posterior(train_X.new_tensor([[0.5, 0.5]])).mean.item(), 1)
        1.0
    """
    x, y = check_observations(train_X, train_Y)
    if x.dim() != 2 or y.dim() != 2:
        raise ValueError(
            f"fit_surrogate takes one data set, (n, d) and (n, m); got {tuple(x.shape)} and {tuple(y.shape)}."
        )
    ends = check_valid_range(valid_range, y)
    campaigns = _check_related(related or (), x, y, ends)
    signs = failure_signs(y, ends)
    return fit_checked(
        x,
        y,
        signs,
        train_Yvar,
        bounds,
        valid_range=ends,
        cat_dims=cat_dims,
        campaigns=campaigns,
        hidden_sizes=hidden_sizes,
        num_steps=num_steps,
    )


@torch.inference_mode(False)
def fit_checked(
    x: Tensor,
    y: Tensor,
    signs: Tensor,
    variances: Tensor | None,
    bounds: Tensor | None,
    *,
    valid_range: Tensor | None,
    cat_dims: Sequence[int] | None,
    campaigns: Sequence[tuple[Tensor, Tensor]],
    hidden_sizes: Sequence[int] | None,
    num_steps: int | None,
) -> DEKLSurrogate:
    """Fit one data set. Where ``signs`` ``(n, m)`` is not 0 the run has failed, and y is not read."""
    x, y, has_failed = x.detach().double(), y.detach().double(), signs != 0
    if (is_empty := (y.isnan() & ~has_failed).all(0)).any():
        raise ValueError(f"Column {int(is_empty.nonzero()[0])} of Y is all nan. Leave it out until it has a value.")
    variances = check_variances(variances, y, allow_zero=True).detach()
    if variances.dim() != 2:
        raise ValueError(f"train_Yvar must have the shape {tuple(y.shape)}, got {tuple(variances.shape)}.")

    seed = int(torch.randint(2**62, (), device="cpu"))
    if num_steps is None:  # A search fits again and again, and on few rows more steps gain nothing.
        num_steps = min(len(x), Settings.for_rows(len(x), seed).schedule.num_steps)
    settings = Settings.for_rows(len(x), seed, hidden_sizes=hidden_sizes, num_steps=num_steps)
    space = Space.around(x, bounds, cat_dims, [points for points, _ in campaigns])
    related = (
        fit_related([(space.encoder(points), values) for points, values in campaigns], settings) if campaigns else None
    )
    # A failure counts as the worst ordinary result: poor enough to steer a search away, and no cliff.
    low, high = extremes(y.masked_fill(has_failed, torch.nan))
    y = y.where(~has_failed, torch.where(signs < 0, low, high))
    model, noise, record = fit_for_search(x, y, variances, has_failed, space, related, settings)
    record.valid_range = valid_range
    surrogate = DEKLSurrogate(model, likelihood_of(noise))
    surrogate._record = record
    return surrogate.requires_grad_(False)


def _check_related(
    related: Sequence[tuple[Tensor, Tensor]], x: Tensor, y: Tensor, valid_range: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    """Return each campaign like the observations, with NaN for the outcome of a failed run."""
    campaigns = []
    for number, campaign in enumerate(related):
        if not isinstance(campaign, tuple | list) or len(campaign) != 2:
            raise TypeError(f"related must be a sequence of pairs (X, Y), but holds a {type(campaign).__name__}.")
        try:
            points, values = (
                part.detach().to(x.device, torch.float64) for part in check_observations(*campaign, y.size(-1))
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"In related[{number}]: {error}") from None
        if points.shape[1:] != x.shape[1:] or values.dim() != 2:
            raise ValueError(f"X of related[{number}] must have shape (n, {x.size(-1)}), got {tuple(points.shape)}.")
        # In an earlier campaign, one good run among many poor ones is what there is to learn.
        has_failed = failure_signs(values, valid_range, warns_of_far=False) != 0
        campaigns.append((points, values.masked_fill(has_failed, torch.nan)))
    return campaigns
