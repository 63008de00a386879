"""Models whose state dicts say what they were built from, so that any of them loads into any other."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.inputs import Placement, at_least_float32
from ..kernels import DEKLKernel
from ..models import DEKL
from ..variational import (
    adopt_saved_family,
    family_of,
)
from . import parts, version3
from .states import take

_NETWORK, _FAMILY = "covar_module.feature_network.", "variational_strategy._variational_distribution."


class StoredNetwork(nn.Module):
    """A feature network made of the parts that a file can name. Its ``structure`` holds their description, as JSON.

    Args:
        network: The parts.
        in_features: The number of columns, if the inputs are a table.
        out_features: F.
        given: Any other modules in it. A state loads into a network that was given their likes.

    Attributes:
        kinds: The closed list of its parts. An adapter's subclass has a longer one.
    """

    kinds = parts.PLUGIN_KINDS
    structure: Tensor
    input_layout = "columns"

    def __init__(
        self, network: nn.Module, in_features: int | None, out_features: int, given: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.network, self.in_features, self.out_features, self.given = network, in_features, out_features, tuple(given)
        part = parts.pack(network, with_state=False, given=given, kinds=self.kinds)
        self.register_buffer("structure", as_bytes({"in_features": in_features, "network": part}))

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, F)``."""
        return self.network(x)

    def prepare_to_load(self, model: DEKL, state: dict[str, Any], prefix: str) -> None:
        """Give the model that holds this network the network and the family of q that a state dict was saved from."""
        saved = take(state, prefix + _NETWORK)
        mean = state.get(f"{prefix}{_FAMILY}variational_mean")
        if mean is None or (network := self._read(saved, mean.size(-1))) is None:
            return
        offset = state.get(f"{prefix}mean_module.raw_constant", mean[..., 0])
        sizes = network.in_features, offset.size(-1) if offset.dim() else None
        if not self.given and sizes != (self.in_features, model.num_outputs):
            raise ValueError(
                f"The state dict has {sizes[0]} columns and {sizes[1] or 1} output(s), but this model has "
                f"{self.in_features} and {model.num_outputs or 1}."
            )
        network.input_layout = self.input_layout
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

    def _read(self, state: dict[str, Tensor], out_features: int) -> "StoredNetwork | None":
        """Return the network of a state, or ``None`` if the state is not that of a stored network."""
        dtype = at_least_float32(Placement.of(self).dtype) if self.given else torch.float64
        if "structure" in state:
            description = from_bytes(state["structure"])
            network = parts.unpack(
                description["network"], with_state=False, given=self.given, dtype=dtype, kinds=self.kinds
            )
            stored = type(self)(network, description["in_features"], out_features, self.given)
            stored.load_state_dict({**state, "structure": stored.structure})
            return stored
        if state and self.given:
            return StoredNetwork(version3.network(state, self.given, dtype), None, out_features, self.given)
        return None


def as_bytes(description: dict[str, Any]) -> Tensor:
    """Return JSON as a tensor, which a state dict can hold."""
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def from_bytes(tensor: Tensor) -> dict[str, Any]:
    """Undo :func:`as_bytes`."""
    return json.loads(bytes(tensor.tolist()))
