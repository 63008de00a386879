"""How diverse the learners are."""

import torch
from torch import Tensor, nn

from ._data.rows import check_inputs
from ._utils.inputs import Inputs, rows_shape
from ._utils.modes import evaluating
from .baselines import DeepEnsemble
from .models import DEKL

__all__ = ["learner_correlation"]


@torch.no_grad()
def learner_correlation(model: nn.Module, x: Inputs, *, output: int = 0) -> Tensor:
    """Return the correlations, over the rows of ``x``, between the learners' shares of the mean (section 3.3).

    For :class:`DEKL`, a learner's share is its features times their mean weights, which fixes its sign. For
    :class:`DeepEnsemble` it is the learner's own output. A constant learner has no correlation, and gives NaN.

    Args:
        model: A :class:`DEKL` or a :class:`DeepEnsemble`. It is evaluated in eval mode.
        x: Inputs, ``(..., N, D)`` with N ≥ 2.
        output: Which output to use, if the model has several.

    Returns:
        ``(..., H, H)``. A network without ``num_learners`` counts each feature as a learner.

    Example:
        >>> learner_correlation(DEKL(MLPEnsemble(8)), torch.randn(100, 8)).shape
        torch.Size([5, 5])
    """
    if not isinstance(model, DEKL | DeepEnsemble):
        raise TypeError(f"model must be a DEKL or a DeepEnsemble, got {type(model).__name__}.")
    x = check_inputs(x)
    if rows_shape(x)[-1] < 2:
        raise ValueError(f"A correlation needs at least 2 rows, got {rows_shape(x)[-1]}.")
    with evaluating(model):
        shares = _shares(model, x)
    dtype, shares = shares.dtype, shares.double()
    if not 0 <= output < shares.size(-1):
        raise ValueError(f"output must be one of {list(range(shares.size(-1)))}, got {output!r}.")
    # Subtracting a row first makes a constant learner exactly zero, rather than rounding error.
    shares = shares[..., output] - shares[..., :1, :, output]
    centred = shares - shares.mean(-2, keepdim=True)
    unit = centred / centred.norm(dim=-2, keepdim=True)
    return (unit.mT @ unit).clamp(-1, 1).to(x.dtype if isinstance(x, Tensor) and x.is_floating_point() else dtype)


def _shares(model: DEKL | DeepEnsemble, x: Inputs) -> Tensor:
    """Return each learner's share of each output, ``(..., N, H, T)``."""
    if isinstance(model, DeepEnsemble):
        return model.feature_network(x).unflatten(-1, (model.num_learners, -1))
    features = model.covar_module.features(x)
    weights = model.variational_strategy.variational_distribution.mean
    weights = weights.unsqueeze(-1) if model.num_outputs is None else weights.mT
    num_learners = getattr(model.feature_network, "num_learners", model.num_features)
    return (features.unsqueeze(-1) * weights.unsqueeze(-3)).unflatten(-2, (num_learners, -1)).sum(-2)
