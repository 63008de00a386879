"""From the means and variances of logits ``(N, C)`` to class probabilities.

    p = softmax(sharpness·moderate(mean, variance) + bias + log_weight)

Moderation stands for the average over the logits' posterior. The sharpness and the bias are temperature scaling.
"""

import torch
from torch import Tensor, nn

from ...likelihoods import moderated_logits


class Softmax(nn.Module):
    """A softmax with a temperature and a bias. Subclasses say how their variance draws the logits together.

    Attributes:
        sharpness: The inverse of the temperature.
        bias: What a calibration adds to the logits, ``(C,)``.
        log_weight: What the classes' weights add, ``(C,)``.
    """

    sharpness: Tensor
    bias: Tensor
    log_weight: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.register_buffer("sharpness", torch.ones((), dtype=torch.float64))
        for name in ("bias", "log_weight"):
            self.register_buffer(name, torch.zeros(num_classes, dtype=torch.float64))

    def forward(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the probabilities."""
        return (self.sharpness * self.moderate(mean, variance) + self.bias + self.log_weight).softmax(-1)

    def moderate(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the logits before the temperature and the bias."""
        raise NotImplementedError


class BaseRateSoftmax(Softmax):
    """Falls back on the base rates, whose logs are ``log_base`` ``(C,)``, as far as the logits are uncertain."""

    log_base: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__(num_classes)
        self.register_buffer("log_base", torch.zeros(num_classes, dtype=torch.float64))

    def moderate(self, mean: Tensor, variance: Tensor) -> Tensor:
        """As :class:`~gpytorch_dekl.CategoricalLikelihood` does."""
        return moderated_logits(mean, variance, self.log_base)
