"""What Ax needs to know of ``SingleTaskDEKL``: its name in saved clients, and how to build it."""

from dataclasses import replace
from typing import Any

import torch
from ax.core.search_space import SearchSpaceDigest
from ax.generators.torch.botorch_modular.surrogate import ModelConfig, submodel_input_constructor
from ax.storage.botorch_modular_registry import register_model
from botorch.models.model import Model
from botorch.utils.types import DEFAULT

from ._single_task import SingleTaskDEKL

register_model(SingleTaskDEKL)


@submodel_input_constructor.register(SingleTaskDEKL)
def _arguments(
    model_class: type[Model], *, model_config: ModelConfig, search_space_digest: SearchSpaceDigest, **others: Any
) -> dict[str, Any]:
    """Pass the bounds in place of Ax's ``Normalize``, which is left out on a unit cube and would rescale levels."""
    if model_config.input_transform_classes is DEFAULT:
        model_config = replace(model_config, input_transform_classes=None)
    for_any_model = submodel_input_constructor.dispatch(Model)
    arguments = for_any_model(model_class, model_config=model_config, search_space_digest=search_space_digest, **others)
    bounds = torch.tensor(search_space_digest.bounds, dtype=torch.float64).mT
    # Ax keeps its failed trials to itself, and standardises the rest, so every value is a measurement.
    return {"bounds": bounds, "valid_range": (-torch.inf, torch.inf), **arguments}
