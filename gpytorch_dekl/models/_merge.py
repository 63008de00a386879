"""Several fitted models as one."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.means import ZeroMean
from torch import Tensor, nn

from .._utils.inputs import layout_of_inputs
from .._utils.modes import independent_copy
from .._weights import BlocksPlusLowRank, mix
from ..learners import Concatenated
from ..variational import posterior_weights
from ._dekl import DEKL, from_weights
from ._prediction import FeaturesAndMean, in_target_units


@torch.no_grad()
def merge(models: DEKL | Sequence[DEKL], *, shares: Tensor | Sequence[float] | None = None) -> DEKL:
    """Return one model with the mean and the joint covariance of a mixture of fitted models.

    Its features are those of all the members, and its covariance holds their disagreement beside their own
    uncertainty. It has copies of their networks, and a float64 q: one block for each member, plus a low rank.

    Args:
        models: Models with the same inputs and ``num_outputs``. One in batch mode counts as all its members.
        shares: Each member's part of the mixture: ``(K,)``, or ``(K, T)`` if they differ by output. They are scaled to
            sum to 1. The default is equal shares.

    Example:
        >>> folds = DEKL(MLPEnsemble(8, batch_shape=[3]))
        >>> merge(folds).num_features
        15
    """
    models = [models] if isinstance(models, nn.Module) else list(models)
    if not models or not all(isinstance(model, DEKL) for model in models):
        raise TypeError(f"merge takes at least one DEKL model, got {[type(model).__name__ for model in models]}.")
    if len(outputs := {model.num_outputs for model in models}) > 1:
        raise ValueError(f"The models must have the same num_outputs, got {outputs}.")
    if layout_of_inputs(models[0].feature_network) == "joined":
        raise ValueError("merge needs inputs whose rows can be counted, which those of a batch of graphs cannot.")
    members = [member for model in models for member in _members(model)]
    posterior = mix(members, _check_shares(shares, len(members), members[0].mean))
    network = independent_copy(Concatenated(map(_FeaturesThenMean, models), posterior.mean.size(-1)))
    network.input_layout = getattr(models[0].feature_network, "input_layout", None)  # type: ignore[assignment]
    return from_weights(network, posterior, num_outputs=models[0].num_outputs).train(models[0].training)


class _FeaturesThenMean(FeaturesAndMean):
    """A mean function is a further feature, whose weight is 1."""

    def forward(self, x: Any) -> Tensor:  # type: ignore[override]
        features, mean = super().forward(x)
        return features if mean is None else torch.cat([features, mean.mT.expand(*features.shape[:-1], -1)], dim=-1)


def _members(model: DEKL) -> list[BlocksPlusLowRank]:
    weights = BlocksPlusLowRank.of(in_target_units(model, posterior_weights(model)))
    batch_shape, member_shape = model.covar_module.batch_shape, weights.mean.shape[-2 if model.num_outputs else -1 :]
    if weights.mean.shape != batch_shape + member_shape:
        raise ValueError(
            f"A model of batch shape {tuple(model.covar_module.batch_shape)} was conditioned on a larger batch of data "
            "sets. Build it with that batch_shape, or condition it on one data set at a time."
        )
    if type(model.mean_module) is not ZeroMean or getattr(model.covar_module, "units", None) is not None:
        own_mean = torch.eye(model.num_outputs or 1).to(weights.mean).squeeze(0)
        weights = weights.followed_by(own_mean, torch.zeros_like(own_mean))
    return weights.map(lambda part: part.reshape(batch_shape.numel(), *part.shape[len(batch_shape) :])).unbind(0)


def _check_shares(given: Tensor | Sequence[float] | None, num_members: int, mean: Tensor) -> Tensor:
    shares = torch.as_tensor([1] * num_members if given is None else given, dtype=torch.float64, device=mean.device)
    if shares.shape not in ((num_members,), (num_members, *mean.shape[:-1])):
        raise ValueError(f"shares needs one row for each of the {num_members} members, got {tuple(shares.shape)}.")
    if not (shares.isfinite().all() and (shares >= 0).all() and (shares.sum(0) > 0).all()):
        raise ValueError(f"shares must be finite, not negative, and not all zero; got {shares.tolist()}.")
    return shares / shares.sum(0)
