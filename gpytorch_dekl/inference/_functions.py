"""Each kind of model as a frozen function from x to latent means ``(..., T, N)``, which holds no data."""

import copy
from functools import partial
from typing import Any, NamedTuple

from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, MultitaskMean, ZeroMean
from gpytorch.models import ExactGP
from gpytorch.models.deep_gps import DeepGP
from linear_operator.operators import BlockLinearOperator, KroneckerProductLinearOperator
from torch import Tensor, nn

from .._gpytorch.operators import evaluate, finite_root
from .._utils.inputs import Inputs
from .._weights import FullRank, WhitenedRows
from ..kernels import DEKLKernel
from ..likelihoods import constant_noise
from ..models import basis_of, is_stock, parameter_groups, prior_mean, weights_by_output
from ..training import FitRecord
from ..variational import DEKLVariationalStrategy
from ._network import RefinedFeatures

# The weights of the features: in a frozen function, and in GPyTorch's families.
_LAST_WEIGHTS = ("last_weights", "variational_mean", "natural_vec")


class Trained(NamedTuple):
    """What a model gives to its refinement.

    Attributes:
        function: The offset: the trained mean, or for a head the prior mean.
        names: Its parameters that become Bayesian.
        features: A head's fixed features, which stand in for the gradient in those.
        has_learned: Whether the offset was trained on the rows, which then flatter it.
        known: The mean function, if it is neither a constant nor a network that has learned. It is kept whole.
    """

    function: nn.Module
    names: list[str]
    features: nn.Module | None
    has_learned: bool
    known: nn.Module | None


def check_model(model: Any) -> None:
    """Refuse a model that is not one network under a linear kernel, or that is refined already."""
    part = DEKLKernel if isinstance(model, ExactGP) else DEKLVariationalStrategy
    is_dekl = isinstance(model, nn.Module) and any(isinstance(module, part) for module in model.modules())
    if not is_dekl or isinstance(model, DeepGP) or (hasattr(model, "likelihood") and hasattr(model, "model")):
        raise TypeError(
            "refine takes a DEKL, an ApproximateGP with a DEKLVariationalStrategy or an ExactGP with a DEKLKernel; "
            f"got {type(model).__name__}."
        )
    if any(isinstance(module, RefinedFeatures) for module in model.modules()):
        raise ValueError(
            "This model is refined already, and refining it again would forget its rows. Add rows with its condition, "
            "or refine the original model on the old and the new rows together."
        )


def freeze(model: Any, likelihood: Likelihood) -> Trained:
    """Take over a copy of the user's model."""
    # What was frozen after a fit has learned all the same.
    fitted = FitRecord.of(model).trained
    learning = {each for name, each in model.named_parameters() if each.requires_grad or name in fitted}
    learned = learning.intersection(parameter_groups(model)["learners"])
    vars(model).pop("_fit_record", None)  # The result keeps nothing of a row.
    mean = getattr(model, "mean_module", ZeroMean())
    is_constant = all(type(part) in (ZeroMean, ConstantMean, MultitaskMean, nn.ModuleList) for part in mean.modules())
    is_known = not is_constant and learned.isdisjoint(mean.parameters())
    if is_stock(model) and not learned and getattr(likelihood, "mixing_weights", None) is None:
        prior, features = _PriorMean(model).requires_grad_(False), _Features(model.covar_module).requires_grad_(False)
        return Trained(prior, [], features, has_learned=False, known=prior if is_known else None)
    kind = _ExactMean if isinstance(model, ExactGP) else _StockMean if is_stock(model) else _CalledMean
    function = kind(model, likelihood)
    # Without learners, the gradient in the last weights is the features themselves.
    chosen = learned or {each for name, each in function.named_parameters() if name.endswith(_LAST_WEIGHTS)}
    names = [name for name, parameter in function.named_parameters() if parameter in chosen]
    known = _KnownMean(function) if is_known else None
    return Trained(function.requires_grad_(False), names, None, has_learned=True, known=known)


class _AlwaysEvaluating(nn.Module):
    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode, in which the features were chosen."""
        return super().train(False)


class _Features(_AlwaysEvaluating):
    def __init__(self, kernel: DEKLKernel) -> None:
        super().__init__()
        self.model: Any = nn.ModuleDict({"covar_module": kernel})

    def forward(self, x: Inputs) -> Tensor:
        return self.model.covar_module._root(x)


class _PriorMean(_AlwaysEvaluating):
    kernel: DEKLKernel

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.mean_module, self.num_outputs = model.mean_module, model.num_outputs
        object.__setattr__(self, "kernel", model.covar_module)  # For its units. The features own it.

    def forward(self, x: Inputs) -> Tensor:
        return prior_mean(self.kernel, self.mean_module, self.num_outputs, x)


class _TrainedMean(_AlwaysEvaluating):
    """A ``model`` whose tensors keep their names, and the weights that turn its outputs into logits, if any."""

    mixing: Tensor | None

    def __init__(self, model: Any, likelihood: Likelihood) -> None:
        super().__init__()
        self.model, mixing = model, getattr(likelihood, "mixing_weights", None)
        self.register_buffer("mixing", None if mixing is None else mixing.detach())

    def forward(self, x: Inputs, *, prior: bool = False) -> Tensor:
        return self._outputs(x, prior) if self.mixing is None else self.mixing @ self._outputs(x, prior)

    def _outputs(self, x: Any, prior: bool) -> Tensor:
        raise NotImplementedError


class _KnownMean(nn.Module):
    def __init__(self, function: _TrainedMean) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Inputs) -> Tensor:
        return self.function(x, prior=True)


class _StockMean(_TrainedMean):
    def __init__(self, model: Any, likelihood: Likelihood) -> None:
        without_q = nn.ModuleDict({"covar_module": model.covar_module, "mean_module": model.mean_module})
        super().__init__(without_q, likelihood)
        self.num_outputs, self.last_weights = model.num_outputs, nn.Parameter(weights_by_output(model).mean.clone())

    def _outputs(self, x: Inputs, prior: bool) -> Tensor:
        parts = self.model.covar_module, self.model.mean_module, self.num_outputs, x
        return prior_mean(*parts) if prior else basis_of(*parts).values(self.last_weights)


class _CalledMean(_TrainedMean):
    """A user's own model, whose ``__call__`` and wrappers all take effect."""

    def _outputs(self, x: Inputs, prior: bool) -> Tensor:
        if isinstance(x, Tensor) and x.dim() > 2:  # A multitask wrapper would claim the last batch dimension.
            return self._outputs(x.flatten(0, -2), prior).unflatten(-1, x.shape[:-1]).movedim(0, -2)
        if not prior:
            return _by_output(self.model(x))
        # A user's own __call__ need not take prior=, but it reaches the strategy.
        at_prior = copy.copy(self.model)
        vars(at_prior)["variational_strategy"] = partial(_call_at_prior, self.model.variational_strategy)
        return _by_output(at_prior(x))


def _call_at_prior(strategy: Any, x: Inputs, **options: Any) -> Any:
    return strategy(x, **options | {"prior": True})


class _ExactMean(_TrainedMean):
    """An ``ExactGP``'s prior, with the weights that its rows give, between any transforms of BoTorch's."""

    def __init__(self, model: ExactGP, likelihood: Likelihood) -> None:
        super().__init__(model, likelihood)
        offset, root = self._prior(*model.train_inputs)
        targets = model.train_targets.reshape(offset.size(-1), -1).mT
        noise = constant_noise(likelihood, len(offset)).mT
        prior = FullRank.standard(root.size(-1), like=root)
        posterior, _ = WhitenedRows.whiten(prior, root, targets, offset=offset, noise=noise).solve()
        self.last_weights = nn.Parameter(posterior.mean.to(root.dtype))
        model.train_inputs = model.train_targets = model.prediction_strategy = model._original_train_inputs = None

    def _outputs(self, x: Tensor, prior: bool) -> Tensor:
        rows = x.flatten(0, -2)
        rows = self.model.transform_inputs(rows) if hasattr(self.model, "transform_inputs") else rows
        offset, root = self._prior(rows)
        mean = offset if prior else offset + (root @ self.last_weights.unsqueeze(-1)).squeeze(-1)
        if hasattr(self.model, "outcome_transform"):
            mean = self.model.outcome_transform.untransform(mean.mT, X=rows)[0].mT
        return mean.unflatten(-1, x.shape[:-1]).movedim(0, -2)

    def _prior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean ``(T, N)``, and a root ``([T], N, F)`` of each output's covariance."""
        prior = self.model.forward(x)
        covariance = evaluate(prior.lazy_covariance_matrix)
        if isinstance(covariance, BlockLinearOperator):
            covariance = covariance.base_linear_op
        elif isinstance(covariance, KroneckerProductLinearOperator):
            covariance = covariance.linear_ops[0]
        if (root := finite_root(covariance)) is None:
            raise TypeError(
                f"refine needs a kernel with finite features, but this one gave {type(covariance).__name__}. Use "
                "DEKLKernel, alone, scaled, or summed with LinearKernel or RFFKernel."
            )
        return _by_output(prior), root


def _by_output(distribution: Any) -> Tensor:
    is_multitask = isinstance(distribution, MultitaskMultivariateNormal)
    return distribution.mean.mT if is_multitask else distribution.mean.unsqueeze(-2)
