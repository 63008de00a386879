"""The links of the classifiers of formats 1 and 2. They are frozen."""

from typing import Any

from torch import Tensor

from ..._utils.inputs import Inputs
from ...likelihoods import moderated_logits
from ...models import DEKL
from .._predictors import ClassProbabilities
from .._targets.links import Softmax


class ProbitSoftmax(Softmax):
    """MacKay's probit approximation, applied to each logit on its own. Of format 1."""

    def __init__(self, num_classes: int, slope: float) -> None:
        super().__init__(num_classes)
        self.slope = slope

    def moderate(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Draw each logit towards zero as far as it is uncertain."""
        return mean * (1 + self.slope * variance).rsqrt()


class NoveltySoftmax(Softmax):
    """The link of format 2. :class:`NoveltyProbabilities` applies its ``onset`` and ``doubt``."""

    def __init__(self, num_classes: int, onset: float, doubt: float) -> None:
        super().__init__(num_classes)
        self.onset, self.doubt = onset, doubt

    def moderate(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Draw the logits together as far as they are uncertain."""
        return moderated_logits(mean, variance)


class NoveltyProbabilities(ClassProbabilities):
    """The classifier of format 2, whose logits have the deviation ``doubt``·max(novelty score - ``onset``, 0)².

    Its temperature stands for the posterior's own variance, so that counts only in the entropies.
    """

    link: NoveltySoftmax

    def __init__(self, model: DEKL, link: NoveltySoftmax, scorer: Any) -> None:
        super().__init__(model, link)
        self.scorer = scorer

    def logits(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """Return the means, and the variances that novelty gives."""
        mean, _ = super().logits(x)
        stddev = self.link.doubt * (self.scorer(x) - self.link.onset).clamp_min(0).square()
        return mean, stddev.square().unsqueeze(-1).expand_as(mean)

    def entropies(self, x: Inputs) -> Tensor:
        """Count both variances as the model's."""
        mean, variance = self.logits(x)
        return self._split_entropy(self.link(mean, variance), mean, variance + super().logits(x)[1])
