"""A refined model's feature network and mean, and their state.

The state is a format. The user's tensors stand once, under ``trained.model.`` and their own names. The others are named
for their role, and give their own sizes. A ``description`` in JSON holds the rest.
"""

import json
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.inputs import Inputs
from ..learners import FourierFeatures, Remoteness, RowTraced, Standardized, Tangent
from ..models import DEKL
from ..variational import adopt_saved_family, family_of
from . import _version2

_FORMAT = "refined 3"


class RefinedFeatures(nn.Module):
    """Maps ``(..., N, D)`` to a linear block, a constant and a Fourier block, each with a prior variance of about 1.

    Args:
        trained: The frozen function whose tangent is the linear block, or else a head's features.
        tangent: Of ``trained``, or ``None`` for a head.
        projection: A matrix that shortens the linear block, if that is long.
        linear_units: Standardises the linear block.
        input_units: Standardises x for the Fourier block. Without them, that block reads the linear one.
        fourier: The Fourier block.
        remoteness: For a classifier, one last feature of the Fourier block's columns. No row has a say in its weight.

    Attributes:
        rotation: Once the posterior is known, it scales the blocks and turns them so that the weights are independent.
    """

    description: Tensor
    projection: Tensor | None
    rotation: Tensor | None

    def __init__(
        self,
        trained: nn.Module,
        tangent: Tangent | None,
        projection: Tensor | None,
        linear_units: Standardized,
        input_units: Standardized | None,
        fourier: FourierFeatures,
        remoteness: Remoteness | None,
    ) -> None:
        super().__init__()
        self.register_buffer("rotation", None)
        self.trained, self.tangent, self.remoteness = trained, tangent, remoteness
        self.linear_units, self.input_units, self.fourier = linear_units, input_units, fourier
        self.register_buffer("projection", projection)
        description = json.dumps({"format": _FORMAT, "tangent_in": [] if tangent is None else tangent.names})
        self.register_buffer("description", fourier.frequency.new_tensor(list(description.encode()), dtype=torch.uint8))

    def forward(self, x: Inputs) -> Tensor:
        """Compute the features."""
        linear = self.trained(x) if self.tangent is None else self.tangent(x)
        linear = self.linear_units(linear if self.projection is None else linear @ self.projection)
        columns = linear if self.input_units is None else self.input_units(x.to(linear.dtype))  # type: ignore[union-attr]
        fourier = self.fourier(columns)
        features = torch.cat([linear / linear.size(-1) ** 0.5, torch.ones_like(linear[..., :1]), fourier], dim=-1)
        if self.rotation is None:
            return features
        features = features @ self.rotation
        return features if self.remoteness is None else torch.cat([features, self.remoteness(columns)], dim=-1)

    def prepare_to_load(self, model: DEKL, state: dict[str, Any], prefix: str) -> None:
        """Give the model that holds this network as many weights as a state dict has."""
        self._read(state, f"{prefix}covar_module.feature_network.")  # It may refuse, before q has changed.
        adopt_saved_family(model, state, prefix)
        model.num_features = family_of(model).num_inducing_points

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._read(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _read(self, state: dict[str, Any], prefix: str) -> None:
        if f"{prefix}linear.1.weight" in state or f"{prefix}linear.1.center" in state:
            _version2.rename(state, prefix)
            state[f"{prefix}description"] = self.description  # That format took the same parameters for granted.
        if f"{prefix}description" in state:
            self._take_sizes({name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)})

    def _take_sizes(self, saved: dict[str, Tensor]) -> None:
        description = json.loads(bytes(saved["description"].tolist()))
        if description["format"] != _FORMAT:
            raise ValueError(f"The state has format {description['format']!r}, not {_FORMAT!r}. Upgrade the package.")
        if bool(description["tangent_in"]) != (self.tangent is not None):
            raise ValueError(
                "The state and this model must both be heads, or both have a trainable network. Freeze the same "
                "parameters before refining as for the saved model."
            )
        if self.tangent is not None:
            self.tangent.take_sizes(description["tangent_in"], saved["tangent.blend"], saved["tangent.signs"])
        like, (num_frequencies, width) = self.fourier.frequency, saved["fourier.frequency"].shape
        self.description = self.description.new_empty(saved["description"].shape)
        self.rotation = like.new_empty(saved["rotation"].shape)
        self.projection = like.new_empty(saved["projection"].shape) if "projection" in saved else None
        self.linear_units = Standardized(like.new_zeros(1, len(saved["linear_units.center"])), by_column=True)
        self.input_units = (
            Standardized(like.new_zeros(1, width), by_column=True) if "input_units.scale" in saved else None
        )
        self.remoteness = Remoteness(width).to(like) if "remoteness.rate" in saved else None
        self.fourier = FourierFeatures(width, 2 * num_frequencies, generator=torch.Generator()).to(like)


class TrainedMean(RowTraced):
    """The trained function, as a mean. Its tensors are in the state of the :class:`RefinedFeatures`."""

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Ignore the second copy of them that format 2 kept here."""
