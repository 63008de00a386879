"""An ensemble of arbitrary modules."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from .._utils.checks import IMAGE_HINT, check_count, check_shape, check_width, run_network
from .._utils.inputs import Inputs, flatten_rows, rows_shape


class Ensemble(nn.Module):
    """The concatenation of any H modules: the feature network Φ of Eq. 4.

    Each learner sees a plain ``(rows, ...)`` batch, so convolutions, BatchNorm and dropout behave as usual. A learner
    whose parameters are all frozen stays in eval mode, so that its BatchNorm statistics are frozen too.

    Args:
        learners: Distinct modules that map ``(rows, *input_shape)`` to ``(rows, M)``.
        features_per_learner: Each learner's output width M.
        input_shape: The shape of one input, such as ``(1, 28, 28)``. GPyTorch reads every leading dimension as a
            batch of data sets, so images travel flat and are restored here.

    Attributes:
        num_learners: The number of learners H.
        out_features: H·M.

    Shape:
        - Input: ``(..., N, D)``, where D is the product of ``input_shape``.
        - Output: ``(..., N, H·M)``, with each learner's M features side by side.

    Example:
        >>> cnns = [nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten()) for _ in range(3)]
        >>> images = torch.randn(10, 1, 8, 8)
        >>> Ensemble(cnns, features_per_learner=2, input_shape=(1, 8, 8))(images.flatten(1)).shape
        torch.Size([10, 6])
    """

    def __init__(
        self, learners: Iterable[nn.Module], *, features_per_learner: int = 1, input_shape: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        check_count("features_per_learner", features_per_learner)
        if isinstance(learners, nn.Module) and not isinstance(learners, nn.ModuleList):
            raise TypeError(f"learners must be a list of modules, got one {type(learners).__name__}. Pass [learner].")
        self.learners = nn.ModuleList(learners)
        if not self.learners:
            raise ValueError("An Ensemble needs at least 1 learner, got 0.")
        first_indices: dict[nn.Module, int] = {}
        for index, learner in enumerate(self.learners):
            if first_indices.setdefault(learner, index) != index:
                raise ValueError(
                    f"Learners {first_indices[learner]} and {index} are the same module, listed twice. "
                    "Build each one separately: [make_learner() for _ in range(H)]."
                )
        self.num_learners = len(self.learners)
        self.features_per_learner = features_per_learner
        self.out_features = self.num_learners * features_per_learner
        self.input_shape = check_shape("input_shape", input_shape)
        self._keep_frozen_learners_in_eval_mode()

    def train(self, mode: bool = True) -> "Ensemble":
        """Set the mode of every learner that is not frozen."""
        super().train(mode)
        self._keep_frozen_learners_in_eval_mode()
        return self

    def forward(self, x: Inputs) -> Tensor:
        """Compute the features of every learner. Each gets a dict or a tuple of tensors as it is."""
        rows, shape = flatten_rows(x), rows_shape(x)
        if self.input_shape and isinstance(x, Tensor):
            check_width(x, math.prod(self.input_shape))
            rows = x.reshape(-1, *self.input_shape)
        features = [self._features(index, rows, math.prod(shape)) for index in range(self.num_learners)]
        return torch.cat(features, dim=-1).view(*shape, self.out_features)

    def _features(self, index: int, rows: Inputs, num_rows: int) -> Tensor:
        features = run_network(self.learners[index], rows)
        if features.dim() == 1:
            features = features.unsqueeze(-1)
        expected = (num_rows, self.features_per_learner)
        if features.shape != expected:
            raise ValueError(
                f"Learner {index} returned shape {tuple(features.shape)}, but {expected} was expected. Every learner "
                f"must have the width features_per_learner={self.features_per_learner}."
                + (f" {IMAGE_HINT}" if features.shape[:-1] != expected[:-1] else "")
            )
        return features

    def _keep_frozen_learners_in_eval_mode(self) -> None:
        for learner in self.learners:
            if {parameter.requires_grad for parameter in learner.parameters()} == {False}:
                learner.eval()
