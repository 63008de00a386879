"""Models whose state dicts say what they were built from, so that any of them loads into any other."""

import json
from collections.abc import Sequence
from typing import Any, cast

import torch
from gpytorch.means import ConstantMean, ZeroMean
from torch import Tensor, nn

from .._tables import Linearised, ObservationModel
from .._utils.inputs import Placement, at_least_float32
from .._weights import Gaussian
from ..kernels import DEKLKernel
from ..models import DEKL, constant_mean, from_weights, is_stock, weights_by_output
from ..variational import (
    BlockVariationalDistribution,
    LowRankVariationalDistribution,
    adopt_saved_family,
    as_family,
    family_of,
    layout_of,
    posterior_weights,
    read_weights,
)
from . import parts, version1, version3

_NETWORK, _FAMILY = "covar_module.feature_network.", "variational_strategy._variational_distribution."


class StoredNetwork(nn.Module):
    """A feature network made of the parts that a file can name. Its ``structure`` holds their description, as JSON.

    Args:
        network: The parts.
        in_features: The number of columns, if the inputs are a table.
        out_features: F.
        given: Any other modules in it. A state loads into a network that was given their likes.
    """

    structure: Tensor

    def __init__(
        self, network: nn.Module, in_features: int | None, out_features: int, given: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.network, self.in_features, self.out_features, self.given = network, in_features, out_features, tuple(given)
        description = {"in_features": in_features, "network": parts.pack(network, with_state=False, given=given)}
        self.register_buffer("structure", as_bytes(description))

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, F)``."""
        return self.network(x)

    def prepare_to_load(self, model: DEKL, state: dict[str, Any], prefix: str) -> None:
        """Give the model that holds this network the network and the family of q that a state dict was saved from."""
        saved = version1.take(state, prefix + _NETWORK)
        is_stored = "structure" in saved or version1.is_network(saved) or (saved and self.given)
        if not is_stored or f"{prefix}{_FAMILY}variational_mean" not in state:
            return
        mean = state[f"{prefix}{_FAMILY}variational_mean"]
        network = self._read(saved, mean.size(-1))
        offset = state.get(f"{prefix}mean_module.raw_constant", mean[..., 0])
        sizes = network.in_features, offset.size(-1) if offset.dim() else None
        if not self.given and sizes != (self.in_features, model.num_outputs):
            raise ValueError(
                f"The state dict has {sizes[0]} columns and {sizes[1] or 1} output(s), but this model has "
                f"{self.in_features} and {model.num_outputs or 1}."
            )
        for name in saved:
            del state[prefix + _NETWORK + name]
        state.update(network.state_dict(prefix=prefix + _NETWORK))

        old = family_of(model).variational_mean
        model.covar_module = DEKLKernel(network, batch_shape=model.covar_module.batch_shape)
        model.num_features = network.out_features
        adopt_saved_family(model, state, prefix)
        model.variational_strategy.double()
        model.variational_strategy.requires_grad_(old.requires_grad)
        network.requires_grad_(old.requires_grad and not self.given)
        model.to(old.device).train(model.training)

    def _read(self, state: dict[str, Tensor], out_features: int) -> "StoredNetwork":
        dtype = at_least_float32(Placement.of(self).dtype) if self.given else torch.float64
        if "structure" in state:
            description = from_bytes(state["structure"])
            network = parts.unpack(description["network"], with_state=False, given=self.given, dtype=dtype)
            stored = StoredNetwork(network, description["in_features"], out_features, self.given)
            stored.load_state_dict({**state, "structure": stored.structure})
            return stored
        if self.given:
            return StoredNetwork(version3.network(state, self.given, dtype), None, out_features, self.given)
        return StoredNetwork(version1.network(state), version1.in_features(state), out_features)


def as_bytes(description: dict[str, Any]) -> Tensor:
    """Return JSON as a tensor, which a state dict can hold."""
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def from_bytes(tensor: Tensor) -> dict[str, Any]:
    """Undo :func:`as_bytes`."""
    return json.loads(bytes(tensor.tolist()))


def stored_model(network: nn.Module, in_features: int | None, weights: Gaussian, offset: Tensor | None = None) -> DEKL:
    """Return a model for prediction, with weights ``(T, F)`` and a constant mean ``(T,)``. One target has no T."""
    num_targets, num_features = weights.mean.shape
    options: dict[str, Any] = {"num_outputs": num_targets if num_targets > 1 else None}
    if offset is not None:
        options["mean_module"] = constant_mean(offset.squeeze(0))
    network = StoredNetwork(network, in_features, num_features).to(weights.mean.device)
    return from_weights(network, weights.map(lambda part: part.squeeze(0)), **options).eval()


def pack_model(model: DEKL) -> dict[str, Any]:
    """Describe a model whose network is made of the parts that a file can name."""
    _check_describable(model)
    weights = posterior_weights(model)
    has_part = type(family_of(model)) in (LowRankVariationalDistribution, BlockVariationalDistribution)
    network, offset = model.feature_network, getattr(model.mean_module, "constant", None)
    features = parts.pack(network.network if isinstance(network, StoredNetwork) else network)
    return {
        "in_features": next(layer.in_features for layer in network.modules() if hasattr(layer, "in_features")),
        "features": features,
        "q": parts.pack(family_of(model) if has_part else as_family(weights.full_rank())),
        "offset": None if offset is None else offset.detach().double().cpu().expand(model.num_outputs or 1).clone(),
    }


def unpack_model(content: dict[str, Any]) -> DEKL:
    """Build the float64 model that :func:`pack_model` described."""
    weights = read_weights(parts.unpack(content["q"])).map(Tensor.detach)
    if weights.mean.dim() == 1:
        weights = weights.map(lambda part: part.unsqueeze(0))
    return stored_model(parts.unpack(content["features"]), content["in_features"], weights, content["offset"])


def model_of_the_mean(model: DEKL, observation: ObservationModel) -> DEKL:
    """Return a regressor's model in the targets' own units: the latent one itself, or else its linearisation."""
    if observation.keeps_mean:
        return model
    network, weights = cast(StoredNetwork, model.feature_network), weights_by_output(model).full_rank()
    linearised = Linearised(observation.num_targets, observation.num_features)
    linearised.observation, linearised.mean, linearised.scale_tril = observation, weights.mean, weights.scale_tril
    linearised.offset = model.mean_module.constant.detach().view(-1, 1)
    linearised.typical_slope = observation.outcome.warp.values.diff().median(-1, keepdim=True).values
    linearised.typical_slope /= observation.outcome.warp.step
    chain = nn.Sequential(network.network, linearised)
    return stored_model(chain, network.in_features, linearised.weights(), weights.mean.new_zeros(len(weights.mean)))


def _check_describable(model: DEKL) -> None:
    if not is_stock(model):
        raise parts.refusal("forward or covar_module of your own")
    if type(model.mean_module) not in (ZeroMean, ConstantMean):
        raise parts.refusal(type(model.mean_module).__name__)
    if model.covar_module.weight_root is not None or model.covar_module.active_dims is not None:
        raise parts.refusal("kernel's weight_covariance or active_dims")
    if layout_of(model)[0]:
        raise parts.refusal("batch of models")
