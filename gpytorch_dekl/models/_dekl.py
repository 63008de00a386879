"""The DEKL model."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, Mean, ZeroMean
from gpytorch.models import ApproximateGP
from gpytorch.variational import CholeskyVariationalDistribution, MeanFieldVariationalDistribution
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._data.rows import check_layout
from .._data.standardization import has_large_offset
from .._gpytorch.distributions import FeatureNormal, normal_from_root
from .._gpytorch.operators import FeatureCovariance, evaluate
from .._utils.checks import check_count
from .._utils.collectives import Group
from .._utils.inputs import Inputs, Placement, as_columns, first_float, layout_of_inputs, leaves
from .._utils.layouts import as_called
from .._utils.memory import CHUNK_SIZE
from .._utils.modes import frozen_copy, independent_copy
from .._weights import Gaussian
from ..kernels import DEKLKernel
from ..learners import Concatenated, RowTraced
from ..likelihoods import constant_noise, response_of
from ..variational import (
    DEKLVariationalStrategy,
    MultiOutputStrategy,
    Stream,
    WeightPrior,
    adopt_saved_family,
    as_family,
    family_of,
    posterior_weights,
    prior_weights,
    with_weights,
)
from ._chunked import predict_in_chunks
from ._conditioning import MAX_COVARIANCE, laplace_update, stream_under
from ._prediction import (
    FunctionMean,
    Predictor,
    SampledFunctions,
    basis_of,
    in_target_units,
    is_stock,
    mean_function,
    prior_mean,
)


class DEKL(ApproximateGP):
    r"""A feature network, and a Gaussian posterior q over the weights of its features.

    .. math:: f(x) = m(x) + \Phi(x)^\top a, \qquad a \sim \mathcal{N}(\mu, \Sigma)

    Numbers of equations and sections, here and elsewhere, are those of the paper *Deep Ensemble Kernel Learning*.

    Train it with any of GPyTorch's variational objectives. As usual there, the model does not own its likelihood.

    Args:
        feature_network: Φ, any module from ``(..., N, D)`` to ``(..., N, F)``. If it has a ``batch_shape``, the model
            is a batch of independent models.
        num_features: The number of features F. The default is ``feature_network.out_features``.
        num_outputs: T, for independent outputs over shared features. ``None`` is a single output.
        weight_prior: ``"identity"`` (Eq. 11) or ``"optimal"`` (Eq. 10).
        variational_family: Makes q from F and ``batch_shape=``. The default has a full-rank Σ, or a diagonal one
            where that would take over a gigabyte, as for 2,048 features and 1,000 classes.
        mean_module: m, which is zero by default. With T outputs, its last batch dimension may be T.
        batch_shape: Holds one q per entry, and broadcasts with the network's batch shape.

    Attributes:
        num_features: F.
        num_outputs: T, or ``None``.
        mean_module: m.
        covar_module: The :class:`DEKLKernel`.

    Shape:
        - Input: a tensor or an array ``(..., N, D)``, or a dict or tuple of them whose first dimension is N.
          The network gets that as its one argument. If it maps ``(N, C, H, W)``, or any ``(N, ...)``, to ``(N, F)``,
          then x has that shape and no batch dimensions.
        - Output: a ``MultivariateNormal`` with mean ``(..., N)``, or with ``num_outputs`` a
          ``MultitaskMultivariateNormal`` with mean ``(..., N, T)``.

    Example:
        >>> model = DEKL(MLPEnsemble(8), num_outputs=2)
        >>> model(torch.randn(100, 8)).mean.shape
        torch.Size([100, 2])
    """

    _takes_any_family = False  # A default q that is diagonal for its size may load a state that is not.

    def __init__(
        self,
        feature_network: nn.Module,
        *,
        num_features: int | None = None,
        num_outputs: int | None = None,
        weight_prior: WeightPrior = "identity",
        variational_family: Callable[..., nn.Module] | None = None,
        mean_module: Mean | None = None,
        batch_shape: Sequence[int] | None = None,
    ) -> None:
        kernel = DEKLKernel(feature_network, batch_shape=batch_shape)
        num_features = _count_features(feature_network, num_features)
        if num_outputs is not None:
            check_count("num_outputs", num_outputs)
        is_too_large = kernel.batch_shape.numel() * (num_outputs or 1) * num_features**2 > MAX_COVARIANCE
        takes_any_family = variational_family is None and is_too_large
        if variational_family is None:
            variational_family = MeanFieldVariationalDistribution if is_too_large else CholeskyVariationalDistribution
        if isinstance(variational_family, nn.Module) or not callable(variational_family):
            raise TypeError(
                "variational_family must be a class such as CholeskyVariationalDistribution or "
                f"MeanFieldVariationalDistribution, got {variational_family!r}."
            )
        output_shape = () if num_outputs is None else (num_outputs,)
        family = variational_family(num_features, batch_shape=kernel.batch_shape + output_shape)
        if first_float(feature_network) is not None and not hasattr(family, "is_given"):
            family = family.to(kernel.device, kernel.dtype)

        strategy_class = DEKLVariationalStrategy if num_outputs is None else MultiOutputStrategy
        ApproximateGP.__init__(self, strategy_class(self, family, weight_prior=weight_prior))
        self.num_features = num_features
        self.num_outputs = num_outputs
        self.mean_module = ZeroMean() if mean_module is None else mean_module
        self.covar_module = kernel
        self._takes_any_family = takes_any_family
        self.variational_strategy._initialize()

    @property
    def feature_network(self) -> nn.Module:
        """The network Φ."""
        return self.covar_module.feature_network

    @property
    def bayesian_layers(self) -> list[str]:
        """After :func:`refine`, the names of the network's layers whose weights the error bars cover. Else none."""
        return getattr(self.feature_network, "bayesian_layers", [])

    def forward(self, x: Any) -> MultivariateNormal:
        """Return the GP prior under the kernel. With several outputs, its last batch dimension runs over them."""
        x, kernel = as_columns(x), self.covar_module
        if isinstance(self.mean_module, FunctionMean):
            features, mean = basis_of(kernel, self.mean_module, self.num_outputs, x)
            if self.num_outputs is None and not kernel.batch_shape:
                return FeatureNormal(cast(Tensor, mean).squeeze(-2), FeatureCovariance(features))
            return FeatureNormal(mean, FeatureCovariance(features.unsqueeze(-3)))
        covariance = FeatureCovariance(kernel._root(x)) if type(kernel) is DEKLKernel else evaluate(kernel(x))
        if (units := getattr(kernel, "units", None)) is not None:
            mean = prior_mean(kernel, self.mean_module, self.num_outputs, x).to(covariance.dtype)
            root = covariance.root.to_dense().unsqueeze(-3) * units.y_scale[..., None, None]
            return normal_from_root(*((mean, root) if self.num_outputs else (mean.squeeze(-2), root.squeeze(-3))))
        mean = mean_function(self.mean_module, self.num_outputs, x).to(covariance.dtype)
        return FeatureNormal(mean, covariance if self.num_outputs is None else covariance.unsqueeze(-3))

    def __call__(self, inputs: Any, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        """Return the posterior at the inputs, or the prior. Arrays move to the network's device and dtype."""
        network: Any = getattr(self.covar_module, "feature_network", self)
        layout = "rows" if self._reads_rows(inputs) else layout_of_inputs(network)
        inputs = as_called(inputs, layout)
        if not isinstance(inputs, Tensor) and layout != "joined":
            if any(isinstance(part, np.ndarray) for part in leaves(inputs)):
                inputs = Placement.of(self).inputs(inputs)
            inputs = inputs if isinstance(inputs, Tensor) or layout == "rows" else check_layout(inputs)
        inputs = as_columns(inputs)
        may_chunk = not (prior or kwargs or self.training or torch.is_grad_enabled() or layout == "joined")
        if may_chunk and (large := predict_in_chunks(self, inputs)) is not None:
            return large
        return self.variational_strategy(inputs, prior=prior, **kwargs)

    @torch.no_grad()
    def condition(
        self,
        x: Inputs | np.ndarray | DataLoader,
        y: Tensor | np.ndarray | None = None,
        *,
        noise: Tensor | float | None = None,
        likelihood: Likelihood | None = None,
        from_prior: bool = False,
        chunk_size: int | None = CHUNK_SIZE,
        group: Group = None,
    ) -> "DEKL":
        """Return a new model whose weights have seen these rows. Nothing is trained.

        Under Gaussian noise the result is exact (section 2.1). Under any other likelihood it is a Laplace
        approximation, with the present posterior q as its prior. Pass exactly one of ``noise`` and ``likelihood``.

        The result keeps no data. It is in eval mode, with its own copy of the network and the mean. Its q is full-rank
        and in float64, which keeps long chains of updates exact.

        Args:
            x: Inputs, ``(..., N, D)``. The network sees them in eval mode. Without ``y``, it is a pair ``(x, y)``
                or a DataLoader of pairs.
            y: Targets, ``(..., N)`` or ``(..., N, T)``. Both may be arrays, also memory-mapped ones.
            noise: The noise variance, which broadcasts to the targets. It is ``likelihood.noise`` for a
                ``GaussianLikelihood``, and ``(likelihood.noise + likelihood.task_noises).unsqueeze(-2)`` for a
                ``MultitaskGaussianLikelihood``.
            likelihood: That of the targets, which may be labels or counts too. Its parameters are not changed. If it
                is not Gaussian, NaN is a missing target, batch mode is refused, and the rows' features pass through a
                temporary file. All classes of the result share one covariance of their weights.
            from_prior: Start from the prior, which gives the exact posterior for these rows. By default the present q
                is updated, which is right for rows that it has not seen.
            chunk_size: The most rows that the network sees at once. The default is 4,096.
            group: The ranks that each hold some of the rows, and the same model. All get the posterior of all the rows.

        Example:
            >>> x = torch.tensor([[1.0], [2.0]])
            >>> model = DEKL(nn.Identity(), num_features=1).condition(x, 3 * x, noise=1e-6, from_prior=True)
            >>> round(model(torch.tensor([[10.0]])).mean.item(), 3)
            30.0
        """
        noise = self._noise_for_conditioning(noise, likelihood)
        weights = prior_weights(self) if from_prior else posterior_weights(self)
        data: Any = x if y is None else (x, y)
        model = independent_copy(self, shared=self.variational_parameters()).eval()
        if group is None and isinstance(x, Tensor | np.ndarray) and 0 in x.shape[:1] and 0 in getattr(y, "shape", ()):
            weights = weights.full_rank().map(Tensor.double)
        elif noise is None:
            weights = laplace_update(weights, *stream_under(likelihood, model, data, chunk_size, group))
        else:
            weights = Stream(model, data, noise, chunk_size, group).posterior(weights.full_rank())
        return with_weights(model, weights)

    @torch.no_grad()
    def sample_functions(self, num_samples: int, *, generator: torch.Generator | None = None) -> nn.Module:
        """Draw whole functions from the posterior, exactly.

        The result is a module that can be evaluated and differentiated anywhere, at a cost linear in the rows. It
        has its own copy of the network, which it runs in eval mode.

        Args:
            num_samples: The number of functions S.
            generator: The source of the draws. The default is torch's own.

        Shape:
            - The module's input: ``(..., N, D)``.
            - Its output: ``(S, ..., N)``, or with ``num_outputs`` ``(S, ..., N, T)``.

        Example:
            >>> functions = DEKL(MLPEnsemble(8)).sample_functions(3)
            >>> functions(torch.randn(100, 8)).shape
            torch.Size([3, 100])
        """
        check_count("num_samples", num_samples)
        return SampledFunctions(self, in_target_units(self, posterior_weights(self)).sample(num_samples, generator))

    def to_module(self) -> nn.Module:
        """Return a frozen copy as a plain module from x to the latent mean and variance, for ``torch.export`` and ONNX.

        Example:
            >>> mean, variance = DEKL(MLPEnsemble(8)).to_module()(torch.randn(100, 8))
            >>> variance.shape
            torch.Size([100])
        """
        predictor = frozen_copy(Predictor(self))
        for traced in [layer for layer in predictor.modules() if isinstance(layer, RowTraced)]:
            traced.prepare_to_export()
        return predictor

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        network: Any = getattr(self.covar_module, "feature_network", None)
        if hasattr(network, "prepare_to_load"):  # It takes the shape of the saved one.
            network.prepare_to_load(self, state, prefix)
        elif f"{prefix}covar_module.feature_network.description" in state:
            raise ValueError("This is the state of a refined model. Load it with load_refined(model, state).")
        elif self._takes_any_family or _differs_in_sharing(self, state, prefix):
            adopt_saved_family(self, state, prefix)
        elif isinstance(network, Concatenated) and _has_as_many_weights(self, state, prefix):
            adopt_saved_family(self, state, prefix)  # A merged q has its members' structure, or is dense.
            network.out_features = self.num_features = family_of(self).num_inducing_points
        if has_large_offset(state, prefix):
            self.double()  # As fit did.
        wide = [name for name in state if name.startswith(prefix) and getattr(state[name], "dtype", 0) == torch.float64]
        if wide and all(name.startswith(f"{prefix}variational_strategy.") for name in wide):
            self.variational_strategy.double()  # A conditioned q, which float32 would spoil.
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def _noise_for_conditioning(self, noise: Tensor | float | None, likelihood: Any) -> Tensor | float | None:
        """Return the Gaussian noise that either argument gives, or ``None`` under another likelihood."""
        if (noise is None) == (likelihood is None):
            raise TypeError("condition takes either noise= or likelihood=. Pass exactly one of the two.")
        if likelihood is None:
            return noise
        if not isinstance(likelihood, Likelihood):
            raise TypeError(f"likelihood must be one of GPyTorch's, got {type(likelihood).__name__}.")
        if (response := response_of(likelihood)).has_known_noise:
            raise TypeError(f"{type(likelihood).__name__} lacks the noise of new rows. Pass that as noise=.")
        if response.is_gaussian:
            noise = constant_noise(likelihood, self.num_outputs or 1)
            return noise.squeeze(-1) if self.num_outputs is None else noise
        return None

    def _reads_rows(self, x: Any) -> bool:
        return is_stock(self) and self.covar_module._reads_rows(x)

    def _has_stock_forward(self) -> bool:
        return type(self).forward is DEKL.forward and "forward" not in vars(self)


def from_weights(network: nn.Module, weights: Gaussian, **options: Any) -> DEKL:
    """Return a model with the given q, which keeps its dtype. It draws no random numbers."""
    batch_shape = weights.mean.shape[: -1 if options.get("num_outputs") is None else -2]
    options |= {"batch_shape": batch_shape, "variational_family": lambda *_, **__: as_family(weights)}
    return DEKL(network, num_features=weights.mean.size(-1), **options)


def _has_as_many_weights(model: DEKL, state: dict[str, Any], prefix: str) -> bool:
    names = (*state, *model.state_dict(prefix=prefix))
    saved = state.get(f"{prefix}variational_strategy._variational_distribution.variational_mean")
    # A member with units has more weights, for its centre.
    has_units = any(name.startswith(prefix) and ".kernel.units." in name for name in names)
    return saved is not None and (has_units or saved.shape == family_of(model).shape())


def _differs_in_sharing(model: DEKL, state: dict[str, Any], prefix: str) -> bool:
    """Whether the model's classes share one Σ, as after ``condition``, and the saved ones do not, or the reverse."""
    own, prefix = family_of(model).state_dict(), f"{prefix}variational_strategy._variational_distribution."
    mean, root = (
        [getattr(part, "shape", None) for part in (own.get(name), state.get(prefix + name))]
        for name in ("variational_mean", "chol_variational_covar")
    )
    return mean[0] == mean[1] and None not in root and root[0] != root[1]


def constant_mean(values: Tensor) -> ConstantMean:
    """Return the mean with these values, one for each output, in their dtype."""
    mean_module = ConstantMean(batch_shape=values.shape).to(values)
    mean_module.constant = values
    return mean_module


def _count_features(network: nn.Module, num_features: Any) -> int:
    declared = getattr(network, "out_features", None)
    if num_features is None and declared is None:
        raise ValueError(f"{type(network).__name__} has no out_features. Pass its output width as num_features=.")
    if num_features is None:
        num_features = declared
    check_count("num_features", num_features)
    if declared not in (None, num_features):
        raise ValueError(f"num_features is {num_features} but the network's out_features is {declared}. Leave it out.")
    return int(num_features)
