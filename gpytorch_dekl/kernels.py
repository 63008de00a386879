"""The DEKL kernel."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator.operators import LinearOperator
from torch import Tensor, nn

from ._data.units import Units
from ._gpytorch.operators import FeatureCovariance, FeatureCrossCovariance
from ._gpytorch.strategy import prediction_strategy
from ._gpytorch.wrappers import keep_low_rank
from ._utils.checks import IMAGE_HINT, broadcast_batch_shapes, check_shape, run_network
from ._utils.inputs import Inputs, as_columns, at_least_float32, first_float, layout_of_inputs, leaves, rows_shape
from ._utils.layouts import as_called, for_network, maps_rows
from ._utils.modes import batch_norms, resting_parts, without_autocast
from ._weights import lower_root

__all__ = ["DEKLKernel"]


class DEKLKernel(Kernel):
    r"""A linear kernel on learned features (Eq. 4).

    .. math:: k(x_1, x_2) = \Phi(x_1)^\top V \Phi(x_2)

    Its rank is at most the number of features F. An ``ExactGP`` with this kernel costs O(N·F²) and builds no N-by-N
    matrix.

    Args:
        feature_network: Φ, any module from ``(..., N, D)`` to ``(..., N, F)``.
        weight_covariance: V, symmetric positive semidefinite, ``(..., F, F)``. The default is the identity.
        learn_weight_covariance: Whether to train V, starting from ``weight_covariance``.
        batch_shape: Broadcasts with the batch shapes of the network and V. Each entry gets its own learned V, but the
            network is never copied.
        active_dims: The input columns that the network sees.

    Shape:
        - Input: ``(..., N, D)`` and ``(..., M, D)``.
        - Output: ``(..., N, M)``.

    Example:
        >>> kernel = DEKLKernel(MLPEnsemble(8))
        >>> kernel(torch.randn(100, 8)).shape
        torch.Size([100, 100])
    """

    weight_root: Tensor | None
    units: Units | None  # A fit with no epochs gives them to a DEKL, which applies those of y.
    prediction_strategy = staticmethod(prediction_strategy)

    def __init__(
        self,
        feature_network: nn.Module,
        *,
        weight_covariance: Tensor | None = None,
        learn_weight_covariance: bool = False,
        batch_shape: Sequence[int] | None = None,
        active_dims: Sequence[int] | Tensor | None = None,
    ) -> None:
        if not isinstance(feature_network, nn.Module):
            raise TypeError(f"feature_network must be an nn.Module, got {type(feature_network).__name__}.")
        root = _initial_root(feature_network, weight_covariance, learn_weight_covariance)
        batch_shape = broadcast_batch_shapes(
            kernel=check_shape("batch_shape", batch_shape),
            network=getattr(feature_network, "batch_shape", ()),
            weight_covariance=() if root is None else root.shape[:-2],
        )
        super().__init__(batch_shape=batch_shape, active_dims=active_dims)
        self.feature_network, self.units = feature_network, None
        if root is not None and learn_weight_covariance:
            self.weight_root = nn.Parameter(root.expand(*batch_shape, -1, -1).contiguous())
        else:
            self.register_buffer("weight_root", root)
        # An indexed view keeps the whole batch of weights, and notes which of its members it stands for.
        self._whole_batch_shape = batch_shape
        self._members: Tensor | None = None
        self._resting: list[nn.Module] = []
        self._maps_rows: dict[int, bool] = {}  # By the number of dimensions of x.
        self._like = torch.empty(0)  # Follows `to`, for a network that holds no tensor.

    @property
    def batch_shape(self) -> torch.Size:
        """The batch shape, without the stock walk through every learner."""
        return self._batch_shape

    @batch_shape.setter
    def batch_shape(self, value: torch.Size) -> None:
        self._batch_shape = value

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the covariance. GPyTorch's own would overlook buffers, and refuse a trunk in half precision."""
        dtype = at_least_float32(self._first_float().dtype)
        if len(dtypes := {dtype, *(parameter.dtype for parameter in self.parameters(recurse=False))}) > 1:
            raise RuntimeError(f"The kernel's parameters have multiple dtypes: {dtypes}.")
        return dtype

    @property
    def device(self) -> torch.device:
        """The device of the network."""
        return self._first_float().device

    def train(self, mode: bool = True) -> "DEKLKernel":
        """Set the mode. A frozen part of the network that was put in eval mode stays there."""
        if self.training:  # In eval mode, the user's choice cannot be told from the rest.
            self._resting = resting_parts(self.feature_network)
        super().train(mode)
        for layer in self._resting:
            if not any(parameter.requires_grad for parameter in layer.parameters()):
                layer.training = False
        return self

    @property
    def weight_covariance(self) -> Tensor | None:
        """The present V, or ``None`` for the fixed identity."""
        return None if self.weight_root is None else self.weight_root.tril() @ self.weight_root.tril().mT

    def features(self, x: Inputs) -> Tensor:
        """Return Φ(x), ``(..., N, F)``, computed from the active columns of ``x``."""
        return self._evaluate(self._active_columns(self._as_called(x)), None)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor | LinearOperator:
        """Evaluate Eq. 4, with one network pass when both inputs are the same."""
        if last_dim_is_batch:
            raise ValueError(
                "DEKLKernel does not support last_dim_is_batch=True. Sum kernels with active_dims instead."
            )
        # Equal inputs that carry gradients need a pass each, or one of them would receive both gradients.
        same = x1 is x2 or (not (x1.requires_grad or x2.requires_grad) and torch.equal(x1, x2))
        root1 = self._evaluate(x1, self.weight_root)
        root2 = root1 if same else self._evaluate(x2, self.weight_root)
        if diag:
            return (root1 * root2).sum(-1)
        return FeatureCovariance(root1) if same else FeatureCrossCovariance(root1, root2.mT)

    def __call__(self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, *args: Any, **params: Any) -> Any:
        """Evaluate the kernel, as any GPyTorch kernel does."""
        x2 = None if x2 is x1 else x2  # Selecting the active columns would make two tensors of one.
        if diag and self.batch_shape:
            # GPyTorch would take a (B, N) diagonal of unbatched inputs for a matrix when B = N.
            x1 = x1.unsqueeze(-1) if x1.dim() == 1 else x1
            x1 = x1[(None,) * (len(self.batch_shape) + 2 - x1.dim())]
        return super().__call__(x1, x2, diag, *args, **params)

    def __getitem__(self, index: Any) -> "DEKLKernel":
        """Select from the batch. The result shares this kernel's parameters."""
        index = index if isinstance(index, tuple) else (index,)
        index = tuple(part.cpu() if isinstance(part, Tensor) else part for part in index)
        return self._view(self._member_indices()[index]) if self.batch_shape else self

    def expand_batch(self, *sizes: Any) -> "DEKLKernel":
        """Broadcast to a larger batch shape. The result shares this kernel's parameters."""
        return self._view(self._member_indices().expand(*sizes))

    def _reads_rows(self, x: Any) -> bool:
        """Whether x is ``(N, ...)`` for this network, as images are, where GPyTorch would see batch dimensions."""
        network = self.feature_network
        has_layout = hasattr(network, "in_features") or getattr(network, "input_layout", None) is not None
        if getattr(x, "ndim", 0) <= 2 or has_layout or self.batch_shape or self.active_dims is not None:
            return False
        if x.ndim not in self._maps_rows:
            with suppress(RuntimeError, ValueError, TypeError, IndexError):  # The call itself will say what is wrong.
                self._maps_rows[x.ndim] = maps_rows(network, x)
        return self._maps_rows.get(x.ndim, False)

    def _as_called(self, x: Any) -> Any:
        """Wrap inputs that are not in GPyTorch's layout."""
        return as_called(x, "rows" if self._reads_rows(x) else layout_of_inputs(self.feature_network))

    def _root(self, x: Inputs) -> Tensor:
        """Return the whitened features ΦL, whose weights have the prior N(0, I)."""
        return self._evaluate(self._active_columns(x), self.weight_root)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        self._like = fn(self._like)
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take the units of the saved kernel, which may have none."""
        start, like = f"{prefix}units.", self._first_float()
        saved = {name.removeprefix(start): value for name, value in state.items() if name.startswith(start)}
        if saved or (self.units is not None and self._has_state_in(state, prefix)):
            blanks = {name: like.new_empty(value.shape, dtype=self.dtype) for name, value in saved.items()}
            self.units = Units(**blanks) if saved else None
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def _has_state_in(self, state: dict[str, Any], prefix: str) -> bool:
        """A state that is loaded with ``strict=False`` may leave the network out, which then keeps its units."""
        has_tensors = first_float(self.feature_network) is not None
        return not has_tensors or any(name.startswith(f"{prefix}feature_network.") for name in state)

    def _first_float(self) -> Tensor:
        tensor = first_float(self.feature_network, self)
        return self._like if tensor is None else tensor

    def _active_columns(self, x: Inputs) -> Inputs:
        x = as_columns(x)
        if self.active_dims is None:
            return x
        if not isinstance(x, Tensor):
            raise TypeError(f"active_dims picks columns of one tensor, but x is a {type(x).__name__}.")
        return x.index_select(-1, self.active_dims)

    def _member_indices(self) -> Tensor:
        if self._members is not None:
            return self._members
        return torch.arange(math.prod(self._whole_batch_shape), device="cpu").view(self._whole_batch_shape)

    def _view(self, members: Tensor) -> "DEKLKernel":
        view = object.__new__(type(self))
        view.__dict__.update(self.__dict__, _members=members, _batch_shape=members.shape)
        return view

    def _evaluate(self, x: Inputs, weight_root: Tensor | None) -> Tensor:
        """Return ΦL, or Φ if there is no L, in the kernel's batch shape."""
        if self._members is None or not self._whole_batch_shape or not isinstance(x, Tensor):
            features = self._weighted_features(x, weight_root)
        else:
            features = self._selected_features(x, weight_root, self._members.to(x.device))
        if self.batch_shape and features.shape[:-2] != self.batch_shape:
            features = features.expand(*broadcast_batch_shapes(x=features.shape[:-2], kernel=self.batch_shape), -1, -1)
        return features

    def _selected_features(self, x: Tensor, weight_root: Tensor | None, members: Tensor) -> Tensor:
        whole = self._whole_batch_shape
        features = self._weighted_features(x.reshape(*x.shape[:-2], *[1] * len(whole), *x.shape[-2:]), weight_root)
        features = features.expand(*x.shape[:-2], *whole, -1, -1).flatten(x.dim() - 2, -3)
        batch_shape = broadcast_batch_shapes(x=x.shape[:-2], kernel=members.shape)
        index = members.expand(batch_shape)[..., None, None, None]
        return features.expand(*batch_shape, -1, -1, -1).take_along_dim(index, dim=-3).squeeze(-3)

    def _weighted_features(self, x: Inputs, weight_root: Tensor | None) -> Tensor:
        x = x if self.units is None else self.units(x)
        network, rows = self.feature_network, rows_shape(x)
        if isinstance(x, Tensor) and x.dim() > 2 and not getattr(network, "batch_shape", ()) and batch_norms(network):
            # BatchNorm would take the second dimension for its channels.
            features = run_network(network, x.flatten(0, -2)).unflatten(0, rows)
        else:
            features = run_network(network, for_network(network, x))
        if features.dim() <= len(rows) or features.size(-2) != rows[-1]:
            raise ValueError(
                f"The feature network must map (..., N, D) to (..., N, F), but it mapped {tuple(leaves(x)[0].shape)} "
                f"to {tuple(features.shape)}. {IMAGE_HINT}"
            )
        if features.dtype in (torch.float16, torch.bfloat16):
            features = features.float()
        if weight_root is None:
            return features
        _check_num_features(features.size(-1), weight_root)
        with without_autocast(features.device):
            return features @ weight_root.tril().to(features.dtype)


keep_low_rank(DEKLKernel)


def _initial_root(network: nn.Module, covariance: Tensor | None, learned: bool) -> Tensor | None:
    """Return the lower triangular L with LLᵀ = V, placed like the network's weights."""
    num_features = getattr(network, "out_features", None)
    if covariance is None:
        if not learned:
            return None
        if num_features is None:
            raise ValueError(
                f"{type(network).__name__} has no out_features to size V. Pass weight_covariance=torch.eye(F)."
            )
        covariance = torch.eye(num_features)
    covariance = torch.as_tensor(covariance).detach()
    covariance = covariance if covariance.is_floating_point() else covariance.to(torch.get_default_dtype())
    root = _semidefinite_root(covariance)
    if num_features is not None:
        _check_num_features(num_features, root)
    like = next(network.parameters(), covariance)
    return root.to(like.device, at_least_float32(like.dtype)).contiguous()


def _semidefinite_root(covariance: Tensor) -> Tensor:
    requirement = "weight_covariance must be a symmetric positive semidefinite matrix"
    if covariance.dim() < 2 or covariance.size(-1) != covariance.size(-2):
        raise ValueError(f"{requirement} of shape (..., F, F), got shape {tuple(covariance.shape)}.")
    if not covariance.isfinite().all():
        raise ValueError(f"{requirement}, but it holds NaN or infinity.")
    tolerance = 10 * covariance.size(-1) * torch.finfo(covariance.dtype).eps * covariance.abs().amax((-2, -1))
    covariance = covariance.double()
    asymmetry = (covariance - covariance.mT).abs().amax((-2, -1))
    if (asymmetry > tolerance).any():
        raise ValueError(f"{requirement}, but it differs from its transpose by {asymmetry.max():.3g}.")
    root, failed = torch.linalg.cholesky_ex(covariance)
    if not failed.any():
        return root
    values, vectors = torch.linalg.eigh(covariance)
    if (values[..., 0] < -tolerance).any():
        raise ValueError(f"{requirement}, but it has the eigenvalue {values.min():.3g}.")
    return lower_root(vectors * values.clamp_min(0).sqrt().unsqueeze(-2))


def _check_num_features(num_features: int, root: Tensor) -> None:
    if num_features != root.size(-1):
        raise ValueError(
            f"The network makes {num_features} features, but weight_covariance has {root.size(-1)} rows. "
            "Give it one row and column per feature."
        )
