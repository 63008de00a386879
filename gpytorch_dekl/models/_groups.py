"""Optimiser groups."""

import gpytorch
from torch import nn

from ..kernels import DEKLKernel


def parameter_groups(model: gpytorch.Module) -> dict[str, list[nn.Parameter]]:
    """Split a model's parameters into three disjoint groups.

    GPyTorch's ``hyperparameters()`` includes any network inside a kernel. Its tutorials train that group at a hundredth
    of the learning rate, at which the learners barely move.

    Args:
        model: Any GPyTorch model. Pass the objective instead to include the likelihood.

    Returns:
        Lists of parameters under three keys. ``"learners"`` has the feature networks and any other plain torch module.
        ``"variational"`` has q. ``"prior"`` has the rest: V, scales, the mean and the likelihood.

    Example:
        >>> groups = parameter_groups(DEKL(MLPEnsemble(8)))
        >>> optimizer = torch.optim.Adam(
        ...     [
        ...         {"params": groups["learners"], "weight_decay": 1e-4},
        ...         {"params": groups["prior"], "lr": 1e-4},
        ...         {"params": groups["variational"], "lr": 1e-2},
        ...     ]
        ... )
    """
    variational, learners = set(model.variational_parameters()), set[nn.Parameter]()
    for module in model.modules():
        if isinstance(module, DEKLKernel):
            learners.update(module.feature_network.parameters())
        elif not isinstance(module, gpytorch.Module):
            learners.update(module.parameters(recurse=False))

    groups: dict[str, list[nn.Parameter]] = {"learners": [], "prior": [], "variational": []}
    for parameter in model.parameters():
        name = "variational" if parameter in variational else "learners" if parameter in learners else "prior"
        groups[name].append(parameter)
    return groups
