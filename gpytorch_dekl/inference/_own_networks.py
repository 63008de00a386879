"""A user's untrained model, made ready for data in any units."""

from collections.abc import Mapping

import torch
from gpytorch.means import ConstantMean, ZeroMean
from torch import Tensor, nn

from .._data.standardization import Standardized
from .._utils.inputs import Inputs, leaves
from .._utils.layouts import RowsFirst
from .._utils.modes import independent_copy
from ..learners import MixedFeatures, MLPEnsemble, PeriodicFeatures
from ..models import DEKL, is_stock
from ._members import Network


def check_own_model(model: DEKL, caller: str) -> None:
    """Refuse a model that is more than its network."""
    if not is_stock(model) or type(model.mean_module) not in (ZeroMean, ConstantMean):
        raise TypeError(
            f"{caller} takes DEKL models with a zero or constant mean and no forward of their own, got a "
            f"{type(model).__name__} that is not. Move any such computation into the feature network."
        )


def network_of(model: DEKL, x: Inputs) -> Network:
    """Return a copy of the network, which standardises x if it starts with a learner of this library."""
    network = independent_copy(model.feature_network)
    if isinstance(first := _first_layer(network), MLPEnsemble | MixedFeatures | PeriodicFeatures):
        codes = list(getattr(first, "num_levels", ()))
        units = Standardized.of_columns(x, fills=False, clamps=True, codes=codes)  # type: ignore[arg-type]
        network = nn.Sequential(units, network)
    elif isinstance(x, RowsFirst):
        network = nn.Sequential(_Unwrapped(), network)
    return Network(network, model.covar_module.batch_shape.numel(), model.num_features)


def columns_of(x: Inputs, model: DEKL, *, with_codes: bool = False) -> nn.Module | None:
    """Return a map to standardised columns. Tokens have no distance, and codes have one only as indicators."""
    if not any(part.is_floating_point() for part in leaves(x)):
        return None
    num_levels = getattr(_first_layer(model.feature_network), "num_levels", {})
    columns = _FloatColumns(num_levels if with_codes else {})
    units = Standardized.of_columns(columns(x), clamps=True)
    units.scale[list(num_levels)] = torch.inf
    return nn.Sequential(columns, units)


class _Unwrapped(nn.Module):
    def forward(self, x: RowsFirst) -> Tensor:
        return x.inputs


class _FloatColumns(nn.Module):
    """The floating-point parts of the inputs side by side, and then an indicator for each level of some columns."""

    def __init__(self, num_levels: Mapping[int, int]) -> None:
        super().__init__()
        self.num_levels = dict(num_levels)

    def forward(self, x: Inputs) -> Tensor:
        table = torch.cat([part.reshape(len(part), -1) for part in leaves(x) if part.is_floating_point()], dim=-1)
        indicators = [table[:, [at]] == torch.arange(size, device=table.device) for at, size in self.num_levels.items()]
        return torch.cat([table, *indicators], dim=-1)


def _first_layer(network: nn.Module) -> nn.Module:
    return _first_layer(network[0]) if isinstance(network, nn.Sequential) else network
