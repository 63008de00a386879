"""Whether a step is plain arithmetic on tensors, and what else a trace of it would hold fixed.

Nothing is inferred from what code does. Code is either on a closed list, or it is unknown and may do anything.
"""

from typing import Any

import numpy as np
import torch
from gpytorch import constraints, means, variational
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.mlls import VariationalELBO
from gpytorch.utils.transforms import inv_sigmoid, inv_softplus
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer, lr_scheduler

from .._data.units import Units
from ..kernels import DEKLKernel
from ..learners import Ensemble, FourierFeatures, MLPEnsemble, PeriodicFeatures, StackedLinear
from ..likelihoods import CategoricalLikelihood, CountLikelihood, HeteroscedasticGaussianLikelihood
from ..models import DEKL
from ..variational import DEKLVariationalStrategy, LowRankVariationalDistribution, MultiOutputStrategy
from ._steps import Stepper
from ._units import ScaledNoise

# Each of these changes nothing, reads no number out of a tensor, and draws only from torch. Subclasses do not count.
# BatchNorm is not among them, as it may read its count of batches.
_PURE = {
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.Unflatten, nn.Linear, nn.LayerNorm, nn.Dropout),
    *(nn.Conv1d, nn.Conv2d, nn.AvgPool1d, nn.AvgPool2d, nn.MaxPool1d, nn.MaxPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Sigmoid, nn.Tanh),
    *(MLPEnsemble, StackedLinear, Ensemble, PeriodicFeatures, FourierFeatures, Units),
    *(VariationalELBO, DEKL, DEKLKernel, DEKLVariationalStrategy, MultiOutputStrategy),
    *(means.ZeroMean, means.ConstantMean, means.LinearMean),
    *(variational.CholeskyVariationalDistribution, variational.MeanFieldVariationalDistribution),
    *(variational.DeltaVariationalDistribution, LowRankVariationalDistribution),
    *(GaussianLikelihood, HomoskedasticNoise, HeteroscedasticGaussianLikelihood),
    *(CategoricalLikelihood, CountLikelihood),
    *(constraints.Interval, constraints.GreaterThan, constraints.Positive, ScaledNoise),
    *(Adam, AdamW, Tensor, nn.Parameter),
}
# What GPyTorch's constraints hold, beside a Softplus.
_TRANSFORMS = (torch.sigmoid, inv_sigmoid, inv_softplus)
_PLAIN = (type(None), int, float, str, torch.Size, torch.dtype, torch.device, np.generic)
_COLLECTIONS = (list, tuple, set)
# What torch's schedulers change. These are inputs of a trace.
_SCHEDULED = ("lr", "betas")


def constants(mll: nn.Module, stepper: Stepper) -> list[Any] | None:
    """Return all that a step depends on beside its tensors' values and its rates, or ``None`` if it is not pure.

    It visits all that the objective and the optimisers hold. A hook is a function like any other, and so is unknown.
    """
    if not all(map(_is_stock_scheduler, stepper.schedulers)):
        return None
    found: list[Any] = []
    seen: set[int] = set()  # A strategy refers back to its model.
    pending: list[Any] = [mll, *stepper.optimizers, *_global_hooks()]
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN):
            found.append(value)
        elif isinstance(value, dict):
            found += value.keys()
            pending += value.values()
        elif isinstance(value, _COLLECTIONS):
            pending += value
        elif type(value) in _PURE:
            found.append((type(value), id(value)))
            pending += [] if id(value) in seen else _parts(value)
            seen.add(id(value))
        elif any(value is each for each in _TRANSFORMS):
            found.append(value)
        else:
            return None
    return found


def _parts(value: Tensor | Optimizer | nn.Module) -> list[Any]:
    if isinstance(value, Tensor):
        hooks = value._backward_hooks, value._post_accumulate_grad_hooks
        return [value.shape, value.stride(), value.dtype, value.requires_grad, *hooks]
    if isinstance(value, Optimizer):
        groups = [{key: group[key] for key in group if key not in _SCHEDULED} for group in value.param_groups]
        return [*groups, *value.state.values(), value._optimizer_step_pre_hooks, value._optimizer_step_post_hooks]
    # No step runs the hooks of a state dict, and an empty cache is the same as none.
    attributes = {name: part for name, part in vars(value).items() if "state_dict" not in name}
    return [{name: part for name, part in attributes.items() if not isinstance(part, dict) or part}]


def _is_stock_scheduler(scheduler: Any) -> bool:
    is_torchs = type(scheduler).__module__ == lr_scheduler.__name__
    return is_torchs and all(map(_is_stock_scheduler, getattr(scheduler, "_schedulers", ())))


def _global_hooks() -> list[Any]:
    """Return the hooks that torch runs for every module and every optimiser."""
    spaces = vars(nn.modules.module), Optimizer.__init__.__globals__
    return [hooks for space in spaces for name, hooks in space.items() if name.startswith("_global_")]
