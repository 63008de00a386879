"""The optimisers of a fit."""

import math
from collections.abc import Sequence

import torch
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.optim import NGD
from gpytorch.variational import NaturalVariationalDistribution, TrilNaturalVariationalDistribution
from torch.optim import Optimizer


def resolve_optimizers(
    mll: MarginalLogLikelihood, optimizer: Optimizer | Sequence[Optimizer] | None, lr: float
) -> list[Optimizer]:
    """Check the user's optimisers, or make the default ones."""
    if not 0 < lr < math.inf:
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


def _defaults(mll: MarginalLogLikelihood, trained: list[torch.nn.Parameter], lr: float) -> list[Optimizer]:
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
        optimizers.append(torch.optim.Adam(for_adam, lr=lr, fused=True))
    return optimizers
