"""The parts of a table's model, and the description of a model that is made of them."""

from typing import Any

from gpytorch.means import ConstantMean, ZeroMean
from torch import Tensor, nn

from ..._files import StoredNetwork, parts
from ..._weights import Gaussian
from ...learners import Scale
from ...models import DEKL, constant_mean, from_weights, is_stock
from ...variational import (
    BlockVariationalDistribution,
    LowRankVariationalDistribution,
    as_family,
    family_of,
    layout_of,
    posterior_weights,
    read_weights,
)
from .._features.calendar import Calendar
from .._features.categories import Indicators, Lookup
from .._features.extrapolation import ExtrapolationFeatures
from .._features.scaling import Clamp, Excess, InputScaler, Select
from .._legacy import version1, version2
from .._legacy.departures import Departures
from .._legacy.links import NoveltySoftmax, ProbitSoftmax
from .._targets.linearised import Linearised
from .._targets.links import BaseRateSoftmax
from .._targets.observation import ObservationModel

TABLE_KINDS = {
    **parts.PLUGIN_KINDS,
    # Feature networks.
    "calendar": parts.Kind(Calendar),
    "select": parts.Kind(Select),
    "scaler": parts.Kind(InputScaler),
    "clamp": parts.Kind(Clamp),
    "excess": parts.Kind(Excess),
    "lookup": parts.Kind(Lookup),
    "indicators": parts.Kind(Indicators),
    "extrapolation": parts.Kind(ExtrapolationFeatures),
    "departures": parts.Kind(Departures),
    "linearised": parts.Kind(Linearised, version2.linearised_arguments, version2.linearised),
    # From the latent function to the target.
    "observation": parts.Kind(ObservationModel, make=version2.observation),
    "uncentred_observation": parts.Kind(version2.UncentredObservation),
    "base_rate_softmax": parts.Kind(BaseRateSoftmax),
    "calibrated_softmax": parts.Kind(NoveltySoftmax),
    "probit_softmax": parts.Kind(ProbitSoftmax),
}


class TableNetwork(StoredNetwork):
    """A stored network that may hold the parts of a table's model. It also loads the states of format 1."""

    kinds = TABLE_KINDS

    @classmethod
    def model_of(
        cls, network: nn.Module, in_features: int | None, weights: Gaussian, offset: Tensor | None = None
    ) -> DEKL:
        """Return a model for prediction, with weights ``(T, F)`` and a constant mean ``(T,)``. One target has no T."""
        num_targets, num_features = weights.mean.shape
        options: dict[str, Any] = {"num_outputs": num_targets if num_targets > 1 else None}
        if offset is not None:
            options["mean_module"] = constant_mean(offset.squeeze(0))
        network = cls(network, in_features, num_features).to(weights.mean.device)
        return from_weights(network, weights.map(lambda part: part.squeeze(0)), **options).eval()

    @classmethod
    def model_in_target_units(
        cls, calendar: Calendar, features: nn.Module, weights: Gaussian, center: Tensor, scale: Tensor
    ) -> DEKL:
        """Turn the features and the weights ``(T, F)`` of standardised targets into a model of the targets."""
        # The targets share the features, which carry the largest scale. Each one's weights carry the rest.
        network = nn.Sequential(calendar, features, Scale(scale.max()))
        return cls.model_of(network, calendar.in_features, weights.times(scale / scale.max()), center)

    @classmethod
    def pack_model(cls, model: DEKL) -> dict[str, Any]:
        """Describe a model whose network is made of this class's parts."""
        _check_describable(model)
        weights = posterior_weights(model)
        has_part = type(family_of(model)) in (LowRankVariationalDistribution, BlockVariationalDistribution)
        network, offset = model.feature_network, getattr(model.mean_module, "constant", None)
        features = parts.pack(network.network if isinstance(network, StoredNetwork) else network, kinds=cls.kinds)
        return {
            "in_features": next(layer.in_features for layer in network.modules() if hasattr(layer, "in_features")),
            "features": features,
            "q": parts.pack(family_of(model) if has_part else as_family(weights.full_rank())),
            "offset": None if offset is None else offset.detach().double().cpu().expand(model.num_outputs or 1).clone(),
        }

    @classmethod
    def unpack_model(cls, content: dict[str, Any]) -> DEKL:
        """Build the float64 model that :meth:`pack_model` described."""
        weights = read_weights(parts.unpack(content["q"])).map(Tensor.detach)
        if weights.mean.dim() == 1:
            weights = weights.map(lambda part: part.unsqueeze(0))
        network = parts.unpack(content["features"], kinds=cls.kinds)
        return cls.model_of(network, content["in_features"], weights, content["offset"])

    def _read(self, state: dict[str, Tensor], out_features: int) -> StoredNetwork | None:
        if not version1.is_network(state):
            return super()._read(state, out_features)
        network = parts.unpack(version1.network(state), kinds=self.kinds)
        return type(self)(network, version1.in_features(state), out_features)


def _check_describable(model: DEKL) -> None:
    if not is_stock(model):
        raise parts.refusal("forward or covar_module of your own")
    if type(model.mean_module) not in (ZeroMean, ConstantMean):
        raise parts.refusal(type(model.mean_module).__name__)
    if model.covar_module.weight_root is not None or model.covar_module.active_dims is not None:
        raise parts.refusal("kernel's weight_covariance or active_dims")
    if layout_of(model)[0]:
        raise parts.refusal("batch of models")
