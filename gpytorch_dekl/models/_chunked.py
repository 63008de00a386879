"""Predictions at so many rows and outputs that the root of their covariance is formed only if it is needed."""

from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from .._gpytorch.distributions import FeatureNormal, join_outputs
from .._gpytorch.operators import DeferredRoot, FeatureCovariance
from .._utils.inputs import Inputs, rows_shape, split_rows
from .._utils.memory import CHUNK_NUMEL, CHUNK_ROWS, join_rows
from ..variational import family_of
from ._prediction import basis_of, is_stock, weights_by_output


def predict_in_chunks(model: Any, x: Inputs) -> MultivariateNormal | None:
    """Return a :class:`DEKL`'s posterior without its gradient, or ``None`` if it is small or in batch mode."""
    shape = rows_shape(x)
    if shape.numel() * family_of(model).shape().numel() <= CHUNK_NUMEL or len(shape) > 1:
        return None
    if not is_stock(model) or len(family_of(model).batch_shape) > (model.num_outputs is not None):
        return None
    weights = weights_by_output(model).map(Tensor.clone)
    parts = model.covar_module, model.mean_module, model.num_outputs
    bases = (basis_of(*parts, rows) for rows in split_rows(x, CHUNK_ROWS))
    mean, variance = join_rows((torch.stack(basis.marginals(weights)) for basis in bases), shape[0])
    first = (0,) if model.num_outputs is None else ()

    @torch.no_grad()
    def root() -> Tensor:
        return basis_of(*parts, x).moments(weights)[1][first]

    rank = weights.predict(weights.mean.new_empty(0, weights.mean.size(-1)))[1].size(-1)
    normal = FeatureNormal(mean[first], FeatureCovariance(DeferredRoot(variance[first], compute=root, rank=rank)))
    return normal if model.num_outputs is None else join_outputs(normal)
