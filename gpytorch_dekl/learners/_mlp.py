"""MLP learners whose weights are stacked, so that a layer of all of them is one batched product."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from .._utils.checks import broadcast_batch_shapes, check_count, check_placement, check_shape, check_width
from .._utils.random import fill_uniform


class MLPEnsemble(nn.Module):
    """H independent MLPs with M linear outputs each: the feature network Φ of Eq. 4.

    Args:
        in_features: The input width D.
        hidden_sizes: The widths of each learner's hidden layers.
        num_learners: The number of learners H.
        features_per_learner: Each learner's output width M.
        activation: Makes the elementwise activation that follows each hidden layer.
        batch_shape: Holds one independent ensemble per entry, as in GPyTorch's batch mode.
        device: The device of the weights.
        dtype: The dtype of the weights.
        generator: The source of the random start. The default is torch's own.

    Attributes:
        num_learners: H.
        out_features: H·M.

    Shape:
        - Input: ``(..., N, D)``, where ``...`` broadcasts with ``batch_shape``.
        - Output: ``(..., N, H·M)``, with each learner's M features side by side.

    Example:
        >>> MLPEnsemble(8, num_learners=5, batch_shape=[3])(torch.randn(100, 8)).shape
        torch.Size([3, 100, 5])
    """

    def __init__(
        self,
        in_features: int,
        hidden_sizes: Sequence[int] = (50,),
        *,
        num_learners: int = 5,
        features_per_learner: int = 1,
        activation: Callable[[], nn.Module] = nn.ReLU,
        batch_shape: Sequence[int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("num_learners", num_learners)
        check_count("features_per_learner", features_per_learner)
        if isinstance(activation, nn.Module) or not callable(activation):
            raise TypeError(f"activation must make a module, as the class nn.ReLU does; got {activation!r}.")
        self.in_features = in_features
        self.num_learners = num_learners
        self.features_per_learner = features_per_learner
        self.out_features = num_learners * features_per_learner
        self.batch_shape = check_shape("batch_shape", batch_shape)

        widths = (in_features, *check_shape("hidden_sizes", hidden_sizes), features_per_learner)
        stack_shape = (*self.batch_shape, num_learners)
        self.layers = nn.ModuleList(_StackedLinear(stack_shape, *sizes, device, dtype) for sizes in pairwise(widths))
        if activation is nn.ReLU:  # In batch mode, fresh memory for the activations costs more than the arithmetic.
            activation = partial(nn.ReLU, inplace=True)
        self.activations = nn.ModuleList(activation().to(device=device, dtype=dtype) for _ in widths[2:])
        self.reset_parameters(generator=generator)

    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        """Draw new weights for every learner."""
        for layer in self.modules():
            if isinstance(layer, _StackedLinear):
                layer.reset_parameters(generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the features of every learner."""
        first, *others = cast(Iterable[_StackedLinear], self.layers)
        check_width(x, self.in_features)
        if x.dtype in (torch.float16, torch.bfloat16):  # From a trunk in half precision.
            x = x.to(first.weight.dtype)
        check_placement(x, first.weight)
        if self.batch_shape:
            batch_shape = self.batch_shape
            if x.shape[:-2] not in (batch_shape, ()):
                batch_shape = broadcast_batch_shapes(x=x.shape[:-2], network=batch_shape)
            output_shape = (*batch_shape, x.size(-2), self.out_features)
            rows = x.expand(*batch_shape, -1, -1).flatten(0, -3)
        else:
            batch_shape, output_shape = self.batch_shape, (*x.shape[:-1], self.out_features)
            rows = x.flatten(0, -2).unsqueeze(0)

        # Rows run along the last dimension, so that neither sharing x nor joining the learners needs a copy.
        num_models, num_rows = rows.shape[:2]
        hidden = first(rows.mT, batch_shape)
        for activation, layer in zip(self.activations, others, strict=True):
            hidden = activation(hidden).view(num_models * self.num_learners, layer.in_features, num_rows)
            hidden = layer(hidden, batch_shape)
        return hidden.view(num_models, self.out_features, num_rows).mT.reshape(output_shape)

    def extra_repr(self) -> str:
        """Show the sizes that the layers do not."""
        return f"num_learners={self.num_learners}, batch_shape={tuple(self.batch_shape)}"


class _StackedLinear(nn.Module):
    """One linear layer of every learner: ``weight`` is ``(*batch, H, out, in)``, ``bias`` is ``(*batch, H, out)``."""

    def __init__(
        self,
        stack_shape: tuple[int, ...],
        in_features: int,
        out_features: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(*stack_shape, out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(*stack_shape, out_features, device=device, dtype=dtype))

    @torch.no_grad()
    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        """Initialise as ``nn.Linear`` does, from one learner's fan-in."""
        bound = 1 / math.sqrt(self.in_features)
        fill_uniform(self.weight, -bound, bound, generator)
        fill_uniform(self.bias, -bound, bound, generator)

    def forward(self, columns: Tensor, batch_shape: torch.Size) -> Tensor:
        """Map ``(B, in, N)`` to ``(B, -1, N)``, where B counts models for a shared input, and else learners."""
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if weight.shape[:-3] != batch_shape:
            weight, bias = weight.expand(*batch_shape, -1, -1, -1), bias.expand(*batch_shape, -1, -1)
        count = columns.size(0)
        return torch.baddbmm(bias.reshape(count, -1, 1), weight.reshape(count, -1, self.in_features), columns)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"
