"""Whether the models of a batch train independently."""

import gpytorch
import torch

from .._data.rows import Rows
from .._utils.modes import batch_norms, evaluating
from .._utils.warning import warn
from ._loop import resting_layers
from ._objective import Objective
from ._states import Snapshot


def independent_shape(objective: Objective, rows: Rows) -> torch.Size:
    """Return the batch shape if no trained parameter is shared between the models, and else an empty shape.

    Shapes alone cannot tell: five learners look like a batch of five. The first model's gradient can.
    """
    mll, resting = objective.mll, resting_layers(objective.mll)
    with evaluating(mll), torch.no_grad():
        shape = objective.score(rows).shape
    torch.clear_autocast_cache()  # Its weights have no gradient.
    if shape.numel() == 1:
        return shape
    named = {name: parameter for name, parameter in mll.named_parameters() if parameter.requires_grad}
    before = Snapshot(mll, ())
    with evaluating(mll.train()):  # The switch of mode clears the caches that were made without gradients.
        # Some layers, such as cuDNN's RNNs, have a gradient only in training mode.
        for layer in set(mll.modules()) - resting - set(batch_norms(mll)):
            layer.training = not isinstance(layer, gpytorch.Module)
        score = objective.score(rows)
        gradients = torch.autograd.grad(score.flatten()[0], list(named.values()), materialize_grads=True)
    before.restore()
    shared = [
        name
        for name, gradient in zip(named, gradients, strict=True)
        if gradient.shape[: score.dim()] != score.shape or gradient.reshape(score.numel(), -1)[1:].any()
    ]
    if shared and all(name.startswith("likelihood.") for name in shared):
        warn(
            f"The models share {', '.join(shared)}, so they share one best epoch. For independent models, build the "
            f"likelihood with batch_shape={score.shape}."
        )
    return torch.Size() if shared else score.shape
