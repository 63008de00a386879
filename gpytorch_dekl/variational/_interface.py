"""How the rest of the package reads and replaces the weights of a model with a :class:`DEKLVariationalStrategy`."""

import copy
from typing import Any, TypeVar

import torch
from gpytorch.models import ApproximateGP
from gpytorch.variational import _VariationalDistribution
from torch import Tensor

from .._utils.inputs import Inputs
from .._weights import FullRank, Gaussian
from ._families import as_family, family_for, read_weights
from ._strategy import DEKLVariationalStrategy, MultiOutputStrategy

Model = TypeVar("Model", bound=ApproximateGP)
# With what power of a factor on Σ each family's parameters change, if the mean is to stay.
_POWERS = {"chol_variational_covar": 0.5, "_variational_stddev": 0.5, "covar_factor": 0.5, "block_root_": 0.5}
_POWERS |= {"natural_vec": -1, "natural_mat": -1, "natural_tril_mat": -0.5}


def family_of(model: ApproximateGP) -> _VariationalDistribution:
    """Return the module that holds q."""
    return model.variational_strategy._variational_distribution


def layout_of(model: ApproximateGP) -> tuple[torch.Size, int | None]:
    """Return the model's batch shape, and its number of outputs, which is ``None`` for a single one."""
    shape = torch.Size(family_of(model).batch_shape)
    return (shape[:-1], shape[-1]) if isinstance(model.variational_strategy, MultiOutputStrategy) else (shape, None)


def posterior_weights(model: ApproximateGP) -> Gaussian:
    """Return q, with mean ``(*batch, [T], F)``."""
    return model.variational_strategy._posterior_weights()


def posterior_and_kl(model: ApproximateGP) -> tuple[Gaussian, Tensor]:
    """Return q and each output's KL term, without asking whether q is initialised, which would wait for the device."""
    weights = read_weights(family_of(model))
    return weights, model.variational_strategy._kl(weights)


@torch.no_grad()
def is_untrained(model: torch.nn.Module) -> bool:
    """Whether every q in a model is as narrow as it starts. A point mass and an ``ExactGP`` cannot show otherwise."""
    return all(each._is_at_start() for each in model.modules() if isinstance(each, DEKLVariationalStrategy))


def prior_weights(model: ApproximateGP) -> FullRank:
    """Return the prior of the weights."""
    return model.variational_strategy._prior_weights()


def offset_and_features(model: ApproximateGP, x: Inputs) -> tuple[Tensor, Tensor]:
    """Return the mean function ``(..., N)`` and the features ``(..., N, F)`` that the weights multiply."""
    return model.variational_strategy._linear_model(x)


def strategy_with(model: ApproximateGP, family: _VariationalDistribution) -> DEKLVariationalStrategy:
    """Return a strategy like the model's own, with another q."""
    own = model.variational_strategy
    return type(own)(model, family, weight_prior=own.weight_prior).train(own.training)


def adopt_saved_family(model: ApproximateGP, state: dict[str, Any], prefix: str) -> None:
    """Give the model a q of the family and the sizes that a state dict holds, unless its own has them."""
    prefix += "variational_strategy._variational_distribution."
    saved = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    own = family_of(model)
    if "variational_mean" in saved and _shapes(saved) != _shapes(own.state_dict()):
        family = family_for(saved).to(own.variational_mean).requires_grad_(own.variational_mean.requires_grad)
        model.variational_strategy = strategy_with(model, family)


def _shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in state.items()}


def with_weights(model: Model, weights: Gaussian) -> Model:
    """Return a model that shares everything with this one but q."""
    other = copy.copy(model)
    strategy = strategy_with(other, as_family(weights))
    ApproximateGP.__init__(other, strategy)  # Gives the copy registries and hooks of its own.
    for registry in ("_modules", "_parameters", "_buffers", "_priors", "_constraints"):
        getattr(other, registry).update(getattr(model, registry))
    other.variational_strategy = strategy
    other.training = model.training
    return other


def can_widen(model: Any) -> bool:
    """Whether :func:`widen` knows the model's q, and the user has left that free."""
    if not isinstance(getattr(model, "variational_strategy", None), DEKLVariationalStrategy):
        return False
    return any(name in _POWERS and each.requires_grad for name, each in family_of(model).named_parameters())


@torch.no_grad()
def widen(model: ApproximateGP, factor: Tensor) -> None:
    """Multiply each output's Σ by its factor ``(*batch, T)``, in place."""
    family = family_of(model)
    factor = factor.squeeze(-1) if layout_of(model)[1] is None else factor
    shape = torch.Size(family.batch_shape)
    factor = factor.sum_to_size(shape) / (factor.numel() // shape.numel())  # One q may serve a batch of data sets.
    for name, parameter in family.named_parameters():
        own = factor.view(shape + (1,) * (parameter.dim() - len(shape))).to(parameter)
        own = own if parameter.shape[: len(shape)] == shape else own.mean()  # Classes may share their Σ.
        if name == "log_stddev":
            parameter.add_(own.log() / 2)
        else:
            parameter.mul_(own ** _POWERS.get(name.rstrip("0123456789"), 0))
