"""A model's functions as plain modules, free of GPyTorch's distributions."""

from typing import TYPE_CHECKING

import torch
from gpytorch.means import Mean, MultitaskMean, ZeroMean
from torch import Tensor, nn

from .._checks import run_network
from .._modes import evaluating, without_autocast
from ..kernels import DEKLKernel

if TYPE_CHECKING:
    from ._dekl import DEKL


def output_means(mean_module: Mean, x: Tensor) -> Tensor:
    """Return the mean function of a model with several outputs, as ``(..., T, N)`` or ``(..., 1, N)``."""
    if isinstance(mean_module, MultitaskMean):
        return run_network(mean_module, x).mT
    return run_network(mean_module, x.unsqueeze(-3))


class FeaturesAndMean(nn.Module):
    """A model's features ``(..., N, F)`` and mean function ``(..., T, N)``, which is ``None`` if it is zero.

    T is 1 for a single output. The model's modules are shared.
    """

    def __init__(self, model: "DEKL") -> None:
        super().__init__()
        if type(model.covar_module) is not DEKLKernel or not model._has_stock_forward():
            raise TypeError(
                f"This {type(model).__name__} has its own forward or covar_module, which would be left out. "
                "Move that computation into the feature network."
            )
        self.kernel, self.num_outputs = model.covar_module, model.num_outputs
        self.mean_module = None if type(model.mean_module) is ZeroMean else model.mean_module

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Run the network and the mean function once."""
        features = self.kernel._root(x)
        if self.mean_module is None:
            return features, None
        if self.num_outputs is None:
            return features, run_network(self.mean_module, x).unsqueeze(-2)
        mean = output_means(self.mean_module, x)
        return features, mean.expand(*mean.shape[:-2], self.num_outputs, -1)


class SampledFunctions(nn.Module):
    """The functions m(x) + Φ(x)ᵀa, for fixed draws ``(S, *batch, [T], F)`` of the weights a."""

    weights: Tensor

    def __init__(self, model: "DEKL", weights: Tensor) -> None:
        super().__init__()
        self.linear_model = FeaturesAndMean(model)
        self.register_buffer("weights", weights)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(S, ..., N)``, or with several outputs to ``(S, ..., N, T)``."""
        with evaluating(self.linear_model):  # Dropout would make each call another function.
            features, mean = self.linear_model(x.unsqueeze(-1) if x.dim() == 1 else x)
        single = self.linear_model.num_outputs is None
        weights = self.weights.unsqueeze(-2) if single else self.weights
        with without_autocast(x.device):
            values = torch.einsum("...nf,s...tf->s...nt", features.to(weights.dtype), weights).to(features.dtype)
        values = values if mean is None else values + mean.mT
        return values.squeeze(-1) if single else values
