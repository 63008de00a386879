"""Finding the units of the data, so that a model's parameters train at one rate whatever they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gpytorch.constraints import GreaterThan, Interval, Positive
from gpytorch.means import ConstantMean, LinearMean
from torch import Tensor, nn
from torch.nn.functional import pad

from .._data.reading import sample_rows
from .._data.rows import Rows
from .._data.source import Source
from .._data.standardization import Standardized
from .._data.units import Units
from .._utils.memory import CHUNK_SIZE
from .._utils.modes import evaluating
from .._utils.scales import moments
from ..learners import MixedFeatures, MLPEnsemble, PeriodicFeatures
from ..likelihoods import (
    NOISE_PARAMETERS,
    STOCK_FLOOR,
    CountLikelihood,
    HeteroscedasticGaussianLikelihood,
    least_to_shape,
)
from ..models import is_stock, prior_mean
from ..variational import is_untrained
from ._objective import Objective


class ScaledNoise(GreaterThan):
    """A noise's constraint, whose raw parameter is that of standardised targets."""

    factor: Tensor

    def __init__(self, lower_bound: Tensor, factor: Tensor) -> None:
        super().__init__(0.0)
        self.lower_bound = lower_bound
        self.register_buffer("factor", factor)

    def transform(self, tensor: Tensor) -> Tensor:
        """Return the variance."""
        return self.factor * self._transform(tensor) + self.lower_bound

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        """Return the raw parameter."""
        return self._inv_transform((transformed_tensor - self.lower_bound) / self.factor)


def takes_units(model: Any) -> bool:
    """Whether this is a stock :class:`DEKL` that has not learned in any units yet."""
    return is_stock(model) and model.covar_module.units is None and is_untrained(model)


@torch.no_grad()
def adopt_units(objective: Objective, source: Source) -> None:
    """Give the model the units of these rows."""
    model, example = objective.model, source.example()
    num_rows = source.num_places or sum(rows.num_rows for rows in source.once())
    sample = sample_rows(source.once(), num_rows, example, torch.Generator().manual_seed(0), CHUNK_SIZE)
    with evaluating(model):
        of_x = _input_units(model.covar_module, sample)
        y_center, y_scale = _target_units(objective, sample)
    torch.clear_autocast_cache()  # Its weights have no gradient.
    mean_scale = y_scale.clone() if _is_free(model.mean_module) else None
    model.covar_module.units = Units(**of_x, y_center=y_center, y_scale=y_scale, mean_scale=mean_scale)


class NoiseScaling:
    """A context in which a likelihood's variances train relative to the targets', if the model has units."""

    def __init__(self, objective: Objective, is_on: bool) -> None:
        units = objective.model.covar_module.units if is_on and is_stock(objective.model) else None
        self._parts = []
        for owner, name, own in _noise_parameters(objective.likelihood):
            if units is not None and type(own) in (GreaterThan, Positive) and isinstance(own._transform, nn.Softplus):
                raw = getattr(owner, name)
                factor = least_to_shape(units.y_scale.square(), raw.shape).to(raw)
                floor = own.lower_bound.where(own.lower_bound.float() != STOCK_FLOOR, STOCK_FLOOR * factor.min())
                self._parts.append((owner, name, own, ScaledNoise(floor, factor)))

    def __enter__(self) -> "NoiseScaling":
        for owner, name, _, scaled in self._parts:
            # A raw value of zero is GPyTorch's start, which is in no units.
            _constrain(owner, name, scaled, keeps_value=bool(getattr(owner, name).any()))
        return self

    def __exit__(self, *_: object) -> None:
        for owner, name, own, scaled in self._parts:
            own.lower_bound = scaled.lower_bound.clone()
            _constrain(owner, name, own, keeps_value=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Show the likelihood in its own form, as a callback may save it. What is left alone comes back exactly."""
        raws = [getattr(owner, name) for owner, name, *_ in self._parts]
        before = [raw.detach().clone() for raw in raws]
        self.__exit__()
        shown = [raw.detach().clone() for raw in raws]
        try:
            yield
        finally:
            for (owner, name, _, scaled), raw, old, new in zip(self._parts, raws, before, shown, strict=True):
                is_untouched = torch.equal(raw, new)
                _constrain(owner, name, scaled, keeps_value=True)
                if is_untouched:
                    raw.data.copy_(old)


def _noise_parameters(likelihood: nn.Module) -> list[tuple[Any, str, Interval]]:
    """Return each trained variance's module, the name of its raw parameter, and its constraint."""
    owners: Iterator[Any] = likelihood.modules()
    return [
        (owner, name, owner.constraint_for_parameter_name(name))
        for owner in owners
        for name, raw in owner.named_parameters(recurse=False)
        if name in NOISE_PARAMETERS and raw.requires_grad
    ]


@torch.no_grad()
def _constrain(owner: Any, name: str, constraint: Interval, *, keeps_value: bool) -> None:
    raw = getattr(owner, name)
    if keeps_value:
        value = owner.constraint_for_parameter_name(name).transform(raw)
        above_floor = constraint.lower_bound * (1 + 2 * torch.finfo(raw.dtype).eps)  # Or the inverse is infinite.
        raw.copy_(constraint.inverse_transform(value.maximum(above_floor)))
    owner.add_module(f"{name}_constraint", constraint)
    owner._constraints[f"{name}_constraint"] = constraint


def _is_free(mean: nn.Module) -> bool:
    """Whether the mean function is one that starts from nothing. Any other is the user's, in the data's units."""
    return type(mean) in (ConstantMean, LinearMean) and all(each.requires_grad for each in mean.parameters())


def _input_units(kernel: Any, sample: list[Rows]) -> dict[str, Any]:
    first, network = next(sample[0].chunks(2)).x, kernel.feature_network
    is_table = isinstance(first, Tensor) and first.is_floating_point()
    if not is_table or (layer := _layer_on_columns(network, first)) is None:
        return {}
    x = torch.cat([rows.x for rows in sample], dim=-2)  # type: ignore[misc]
    clamps = type(network) not in (nn.Identity, nn.Linear)  # A linear model stays linear.
    codes = list(getattr(layer, "num_levels", ()))
    tables = [Standardized.of_columns(table, clamps=clamps, codes=codes) for table in x.reshape(-1, *x.shape[-2:])]
    center = torch.stack([table.center for table in tables]).view(*x.shape[:-2], 1, -1)
    scale = torch.stack([table.scale for table in tables]).view_as(center)
    limits = [table.limit for table in tables if table.limit is not None]
    return {"x_center": center, "x_scale": scale, "x_limit": torch.stack(limits).amin(0) if limits else None}


def _layer_on_columns(network: nn.Module, x: Any) -> nn.Module | None:
    """Return a layer that is given x itself, and will learn on any units. Other networks may rely on those of x."""
    found: list[nn.Module] = [network] if type(network) is nn.Identity else []

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and inputs[0].numel() == x.numel() and inputs[0].data_ptr() == x.data_ptr():
            found.append(layer)

    kinds = (MLPEnsemble, MixedFeatures, PeriodicFeatures, nn.Linear)
    learning = [each for each in network.modules() if all(own.requires_grad for own in each.parameters())]
    hooks = [layer.register_forward_pre_hook(note) for layer in learning if isinstance(layer, kinds)]
    try:
        network(x := x.flatten(0, -2)[:2].contiguous())
    finally:
        for hook in hooks:
            hook.remove()
    return next(iter(found), None)


def _target_units(objective: Objective, sample: list[Rows]) -> tuple[Tensor, Tensor]:
    """Return the centre and the scale ``(..., T)`` of what the mean function leaves of the latent one."""
    model, likelihood = objective.model, objective.likelihood
    is_count = isinstance(likelihood, CountLikelihood)
    ones = torch.ones(model.num_outputs or 1, device=objective.device, dtype=model.covar_module.dtype)
    response = objective.response
    is_count_without_link = response.is_discrete and not response.has_stock_units
    has_factor = bool(getattr(likelihood, "rank", False))  # No constraint could carry the scale of correlated noise.
    if not (is_count or is_count_without_link or response.is_real) or has_factor:
        return 0 * ones, ones

    def residuals(rows: Rows) -> Tensor:
        y = rows.y.unsqueeze(-1) if rows.row_dim == -1 else rows.y
        y = y.log1p() if is_count else y
        if _is_free(model.mean_module):
            return y
        return y - prior_mean(model.covar_module, model.mean_module, model.num_outputs, rows.x).mT[..., : y.size(-1)]

    y = torch.cat([residuals(rows) for rows in sample], dim=-2).movedim(-2, 0)
    center, scale = (part.view(y.shape[1:]).to(ones) for part in moments(y.flatten(1).double()))
    if isinstance(likelihood, HeteroscedasticGaussianLikelihood):  # The second output is the log noise.
        return torch.cat([center, 2 * scale.log()], dim=-1), pad(scale, (0, 1), value=1)
    return center, torch.ones_like(scale) if is_count else scale
