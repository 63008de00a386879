"""A refined model from its state, without data."""

from collections.abc import Mapping
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn

from .._data.standardization import has_large_offset
from .._files import as_bytes, from_bytes, take
from .._utils.inputs import at_least_float32, first_float
from .._utils.memory import CHUNK_ROWS
from .._utils.modes import independent_copy
from .._weights import LowRankPlusDiagonal
from ..models import DEKL
from . import _old_states
from ._network import FEATURES, RefinedFeatures, assemble
from ._trained import check_model, freeze


@torch.inference_mode(False)
@torch.no_grad()
def load_refined(model: nn.Module, state: Mapping[str, Tensor], *, kernel: Kernel | None = None) -> DEKL:
    """Return the refined model that has this state dict.

    Args:
        model: Of the architecture that :func:`refine` was given, with any weights. It stays as it is.
        state: The refined model's ``state_dict()``. The likelihood has its own.
        kernel: If :func:`refine` was given a kernel that holds a class of your own, one that is built like it. The
            state describes GPyTorch's usual kernels itself.

    Example:
        >>> x = torch.randn(50, 3)
        >>> refined, _ = refine(nn.Linear(3, 1), gpytorch.likelihoods.GaussianLikelihood(), (x, x[:, 0]))
        >>> torch.equal(load_refined(nn.Linear(3, 1), refined.state_dict())(x).mean, refined(x).mean)
        True
    """
    check_model(model)
    saved = dict(state) if isinstance(state, Mapping) else {}
    if f"{FEATURES}description" not in saved and not _old_states.is_version2(saved, FEATURES):
        raise ValueError(
            "This is not the state dict of a refined model. Pass refined.state_dict(), or torch.load of it."
        )
    mean = saved["variational_strategy._variational_distribution.variational_mean"]
    implied = {"layout": "columns", "chunk_rows": CHUNK_ROWS, "row": None, "has_known": False}
    implied["num_outputs"] = len(mean) if mean.dim() > 1 else None
    if _old_states.is_version2(saved, FEATURES):
        _old_states.from_version2(saved, FEATURES, implied)
    description = from_bytes(saved[f"{FEATURES}description"])

    model, mixing = independent_copy(model).eval(), saved.get(f"{FEATURES}trained.mixing")
    like = first_float(model.double() if has_large_offset(saved) else model)
    like = saved[f"{FEATURES}rotation"] if like is None else like.new_empty(0, dtype=at_least_float32(like.dtype))
    likelihood: Likelihood | None = getattr(model, "likelihood", None)  # An ExactGP's, for the shape of its weights.
    kind: dict[str, Any] = {"is_head": f"{FEATURES}tangent.blend" not in saved, "has_known": description["has_known"]}
    trained = freeze(model, likelihood, mixing=None if mixing is None else mixing.to(like).clone(), **kind)
    features = RefinedFeatures(trained, description["layout"])
    features.rotation, features.description, features.kernel_block = like, as_bytes(description), kernel
    features.load_state_dict(take(dict(state), FEATURES))

    weights = LowRankPlusDiagonal.diagonal(*like.new_ones(2, *mean.shape))
    refined = assemble(
        features, trained, weights, like.new_ones(2, mean.shape[:-1].numel()), description["num_outputs"]
    )
    refined.load_state_dict(state)
    return refined
