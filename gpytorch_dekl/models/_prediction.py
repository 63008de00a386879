"""Features times weights plus the mean function, in plain modules that are free of GPyTorch's distributions.

Inside, there is always a dimension of T outputs, which is 1 for a single output.
"""

from typing import Any, NamedTuple

import torch
from gpytorch.means import ConstantMean, Mean, MultitaskMean, ZeroMean
from gpytorch.models import ApproximateGP
from torch import Tensor, nn

from .._utils.checks import check_mean, run_network
from .._utils.inputs import Inputs, as_columns, leaves, rows_shape
from .._utils.modes import evaluating, independent_copy, without_autocast
from .._weights import Gaussian
from ..kernels import DEKLKernel
from ..variational import posterior_weights


class FunctionMean(Mean):
    """A factor times a function from any inputs to ``(..., T, N)``, plus a constant. Both are ``(T,)``.

    A ``known`` part of the function stays whole: ``known_factor`` gives back what the factor takes of it.
    """

    factor: Tensor
    constant: Tensor
    known_factor: Tensor

    def __init__(self, function: nn.Module, factor: Tensor, constant: Tensor, known: nn.Module | None) -> None:
        super().__init__()
        self.function, self.known = function, known
        self.register_buffer("known_factor", 1 - factor)
        self.register_buffer("factor", factor)
        self.register_buffer("constant", constant)

    def forward(self, x: Inputs, values: Tensor | None = None) -> Tensor:
        """Return ``(..., T, N)``, from the function's values if they are at hand."""
        mean = self.factor[:, None] * (self.function(x) if values is None else values) + self.constant[:, None]
        return mean if self.known is None else mean + self.known_factor[:, None] * self.known(x)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}factor" in state:  # Format 2 kept nothing whole.
            state.setdefault(f"{prefix}known_factor", torch.zeros_like(state[f"{prefix}factor"]))
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


def mean_function(mean_module: Mean, num_outputs: int | None, x: Inputs) -> Tensor:
    """Return the mean function as ``(..., N)``, or with several outputs as ``(..., T, N)`` or ``(..., 1, N)``."""
    if isinstance(mean_module, FunctionMean):
        mean = mean_module.forward(x)
        return mean.squeeze(-2) if num_outputs is None else mean
    if not isinstance(x, Tensor):
        if not isinstance(mean_module, ZeroMean | ConstantMean):
            raise TypeError(
                f"{type(mean_module).__name__} needs x as one tensor, got a {type(x).__name__}. Use ConstantMean."
            )
        x = torch.empty(*rows_shape(x), 0, device=leaves(x)[0].device)
    if isinstance(mean_module, MultitaskMean):
        return run_network(mean_module, x).mT
    x = x if num_outputs is None else x.unsqueeze(-3)
    mean = run_network(mean_module, x)
    is_column = (
        mean.dim() == x.dim() and mean.shape == (*x.shape[:-1], 1) and not getattr(mean_module, "batch_shape", ())
    )
    return mean.squeeze(-1) if is_column else check_mean(mean, x.size(-2))


def prior_mean(kernel: DEKLKernel, mean_module: Mean, num_outputs: int | None, x: Inputs) -> Tensor:
    """Return a :class:`DEKL`'s mean function in the targets' units, as ``(..., T, N)``."""
    units, x = getattr(kernel, "units", None), as_columns(x)
    is_scaled = units is not None and units.mean_scale is not None
    mean = mean_function(mean_module, num_outputs, units(x) if units is not None and is_scaled else x)
    mean = mean.unsqueeze(-2) if num_outputs is None else mean.expand(*mean.shape[:-2], num_outputs, -1)
    if units is None:
        return mean
    return units.y_center.unsqueeze(-1) + (units.mean_scale.unsqueeze(-1) * mean if is_scaled else mean)


def in_target_units(model: ApproximateGP, weights: Gaussian) -> Gaussian:
    """Turn a :class:`DEKL`'s q into the weights of the kernel's own features."""
    units = getattr(model.covar_module, "units", None)
    if units is None:
        return weights
    return weights.times(units.y_scale.squeeze(-1) if model.num_outputs is None else units.y_scale)


def weights_by_output(model: ApproximateGP) -> Gaussian:
    """Return q in the targets' units, without its gradient, and with mean ``(*batch, T, F)``."""
    weights = in_target_units(model, posterior_weights(model)).map(Tensor.detach)
    output_dim = weights.mean.dim() - 1
    return weights.map(lambda part: part.unsqueeze(output_dim)) if model.num_outputs is None else weights


class Basis(NamedTuple):
    """Features ``(..., N, F)``, and the mean function ``(..., T, N)``, which is ``None`` if it is zero."""

    features: Tensor
    offset: Tensor | None

    def values(self, weights: Tensor) -> Tensor:
        """Return the functions ``(..., T, N)`` of fixed weights ``(..., T, F)``."""
        with without_autocast(weights.device):
            values = weights @ self.features.to(weights.dtype).mT
        return self._add_offset(values.to(self.features.dtype))

    def marginals(self, weights: Gaussian) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance, ``(..., T, N)``."""
        mean, variance = weights.marginals(self.features)
        mean = self._add_offset(mean)
        return mean, variance.expand_as(mean)

    def moments(self, weights: Gaussian) -> tuple[Tensor, Tensor]:
        """Return the mean ``(..., T, N)`` and a covariance root ``(..., T, N, K)``."""
        if weights.mean.dim() > 2 or self.features.dim() == 2:
            mean, root = weights.predict(self.features.unsqueeze(-3))
        else:  # All rows in one product, or matmul would copy Σ's root for each batch.
            mean, root = weights.predict(self.features.flatten(0, -2))
            rows = self.features.shape[:-1]
            mean, root = mean.unflatten(1, rows).movedim(0, -2), root.unflatten(1, rows).movedim(0, -3)
        return self._add_offset(mean), root

    def _add_offset(self, values: Tensor) -> Tensor:
        return values if self.offset is None else values + self.offset


def basis_of(kernel: DEKLKernel, mean_module: Mean, num_outputs: int | None, x: Inputs) -> Basis:
    """Run a model's network and mean function."""
    network: Any = kernel.feature_network
    x = kernel._as_called(x)
    if isinstance(mean_module, FunctionMean):  # A refined model's features and mean come from one pass.
        features, values = network.with_outputs(as_columns(x))
        return Basis(features, mean_module.forward(as_columns(x), values))
    features = kernel._root(x)
    if kernel.units is not None:
        return Basis(features, prior_mean(kernel, mean_module, num_outputs, x))
    if type(mean_module) is ZeroMean:
        return Basis(features, None)
    if type(mean_module) is ConstantMean and num_outputs is None and not mean_module.batch_shape:
        return Basis(features, mean_module.constant.expand(1, features.size(-2)))  # Its own call is slow on few rows.
    return Basis(features, prior_mean(kernel, mean_module, num_outputs, x))


def is_stock(model: nn.Module) -> bool:
    """Whether this is a :class:`DEKL` that computes nothing beside its network and its mean function."""
    has_stock_forward = getattr(model, "_has_stock_forward", lambda: False)
    return has_stock_forward() and type(model.covar_module) is DEKLKernel


class FeaturesAndMean(nn.Module):
    """A :class:`DEKL`'s network and mean function, which it shares."""

    def __init__(self, model: ApproximateGP) -> None:
        super().__init__()
        if not is_stock(model):
            raise TypeError(
                f"This {type(model).__name__} has its own forward or covar_module, which would be left out. "
                "Move that computation into the feature network."
            )
        self.kernel, self.mean_module, self.num_outputs = model.covar_module, model.mean_module, model.num_outputs

    def forward(self, x: Inputs) -> Basis:
        """Run both once."""
        return basis_of(self.kernel, self.mean_module, self.num_outputs, x)

    def as_targets(self, values: Tensor) -> Tensor:
        """Turn ``(..., T, N)`` into the layout of the model's targets."""
        return values.squeeze(-2) if self.num_outputs is None else values.mT


class Predictor(nn.Module):
    """A :class:`DEKL`'s present posterior, from x to the latent mean and variance."""

    def __init__(self, model: ApproximateGP) -> None:
        super().__init__()
        self.linear_model, weights = FeaturesAndMean(model), weights_by_output(model)
        self._structure, self._names = type(weights), list(weights.tensors())
        for name, tensor in weights.tensors().items():
            self.register_buffer(name, tensor)

    @property
    def weights(self) -> Gaussian:
        """The distribution of the weights."""
        return self._structure(*(getattr(self, name) for name in self._names))

    def means(self, x: Inputs) -> Tensor:
        """Return the mean ``(..., T, N)``, in O(F) a row rather than O(F²)."""
        return self.linear_model(x).values(self.weights.mean)

    def forward(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """Return both in the layout of the targets."""
        mean, variance = self.linear_model(x).marginals(self.weights)
        return self.linear_model.as_targets(mean), self.linear_model.as_targets(variance)


class SampledFunctions(nn.Module):
    """The functions m(x) + Φ(x)ᵀa, for fixed draws ``(S, *batch, [T], F)`` of the weights a."""

    weights: Tensor

    def __init__(self, model: ApproximateGP, weights: Tensor) -> None:
        super().__init__()
        self.linear_model = independent_copy(FeaturesAndMean(model))
        self.register_buffer("weights", weights)

    def forward(self, x: Inputs) -> Tensor:
        """Map ``(..., N, D)`` to ``(S, ..., N)``, or with several outputs to ``(S, ..., N, T)``."""
        with evaluating(self.linear_model):  # Dropout would make each call another function.
            basis = self.linear_model(x)
        weights = self.weights.unsqueeze(-2) if self.linear_model.num_outputs is None else self.weights
        while weights.dim() <= basis.features.dim():  # The samples go in front of the batch dimensions of x.
            weights = weights.unsqueeze(1)
        return self.linear_model.as_targets(basis.values(weights))
