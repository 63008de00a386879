"""The optimisers of a fit."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.optim import NGD
from gpytorch.variational import NaturalVariationalDistribution, TrilNaturalVariationalDistribution
from torch.optim import Optimizer

# The rate of a fit with no epochs, for layers of up to this many inputs.
_RATE, _WIDTH_AT_RATE = 0.01, 100


def resolve_optimizers(
    mll: MarginalLogLikelihood, optimizer: Optimizer | Sequence[Optimizer] | None, lr: float | None
) -> list[Optimizer]:
    """Check the user's optimisers, or make the default ones. With no ``lr``, each layer gets a rate that suits it."""
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr must be positive and finite, got {lr}.")
    trained = [parameter for parameter in mll.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("Every parameter is frozen, so there is nothing to fit. Call requires_grad_() on some.")
    if optimizer is None:
        return _defaults(mll, trained, lr)

    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(f"optimizer must be a torch optimiser instance or a sequence of them, got {optimizer!r}.")
    if any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
        raise TypeError("fit calls step() without a closure, which LBFGS needs. Use Adam, or a hand-written loop.")
    held = {parameter for each in optimizers for group in each.param_groups for parameter in group["params"]}
    if held.isdisjoint(trained):
        raise ValueError("The optimizer holds none of this objective's parameters. Build it from mll.parameters().")
    return optimizers


def _defaults(mll: MarginalLogLikelihood, trained: list[torch.nn.Parameter], lr: float | None) -> list[Optimizer]:
    # A natural family's backward pass returns natural gradients, which only NGD can use.
    natural = {
        parameter
        for module in mll.modules()
        if isinstance(module, NaturalVariationalDistribution | TrilNaturalVariationalDistribution)
        for parameter in module.parameters()
    }
    optimizers: list[Optimizer] = []
    if for_ngd := [parameter for parameter in trained if parameter in natural]:
        optimizers.append(NGD(for_ngd, num_data=mll.num_data))
    if for_adam := [parameter for parameter in trained if parameter not in natural]:
        groups = [{"params": for_adam}] if lr is not None else _by_width(mll, for_adam)
        optimizers.append(torch.optim.Adam(groups, lr=lr or _RATE, fused=True))
    return optimizers


def _by_width(mll: MarginalLogLikelihood, parameters: list[torch.nn.Parameter]) -> list[dict[str, Any]]:
    """Adam moves every weight alike, so a unit's change grows with the number of its inputs."""
    layers = (layer for layer in mll.modules() if isinstance(getattr(layer, "weight", None), torch.Tensor))
    widths = {layer.weight: _num_inputs(layer) for layer in layers}
    by_rate: dict[float, list[torch.nn.Parameter]] = {}
    for parameter in parameters:
        by_rate.setdefault(_RATE * min(1, _WIDTH_AT_RATE / widths.get(parameter, 1)), []).append(parameter)
    return [{"params": group, "lr": rate} for rate, group in by_rate.items()]


def _num_inputs(layer: Any) -> int:
    return layer.weight[0].numel() if hasattr(layer, "in_channels") else getattr(layer, "in_features", 1)
