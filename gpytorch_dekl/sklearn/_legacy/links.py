"""The links of the classifiers of formats 1 and 2. They are frozen."""

import torch
from torch import Tensor

from ...likelihoods import moderated_logits
from .._targets.links import Softmax


class ProbitSoftmax(Softmax):
    """MacKay's probit approximation, applied to each logit on its own. Of format 1."""

    def __init__(self, num_classes: int, slope: float) -> None:
        super().__init__(num_classes)
        self.slope = slope

    def moderate(self, mean: Tensor, variance: Tensor, novelty: Tensor | None) -> Tensor:
        """Draw each logit towards zero as far as it is uncertain."""
        return mean * (1 + self.slope * variance).rsqrt()


class NoveltySoftmax(Softmax):
    """Doubts the logits by ``doubt`` times the square of the novelty score above ``onset``. Of format 2."""

    needs_novelty = True

    def __init__(self, num_classes: int, onset: float, doubt: float) -> None:
        super().__init__(num_classes)
        self.onset, self.doubt = onset, doubt

    def moderate(self, mean: Tensor, variance: Tensor, novelty: Tensor | None) -> Tensor:
        """The temperature stands for the logits' own variance, so that is not used."""
        return moderated_logits(mean, torch.zeros_like(mean) + self.doubt_variance(novelty))

    def doubt_variance(self, novelty: Tensor | None) -> Tensor | float:
        """Return ``(N, 1)``."""
        if novelty is None:
            return 0.0
        return (self.doubt * (novelty - self.onset).clamp_min(0).square()).square().unsqueeze(-1)
