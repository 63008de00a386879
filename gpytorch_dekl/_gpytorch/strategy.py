"""Weight-space prediction for a user's ``ExactGP``."""

from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator.operators import LinearOperator
from torch import Tensor

from .._weights import FullRank, WhitenedRows
from .operators import FeatureCovariance, NoisyFeatureCovariance, finite_root


def prediction_strategy(
    train_inputs: list[Tensor], train_prior_dist: MultivariateNormal, train_labels: Tensor, likelihood: Likelihood
) -> DefaultPredictionStrategy:
    """Predict in weight space if the prior has a finite root and the noise is diagonal, and else as GPyTorch does."""
    return _choose(train_inputs, train_prior_dist, train_labels, likelihood, keep_graph=False)


def _choose(
    train_inputs: list[Tensor],
    train_prior_dist: MultivariateNormal,
    train_labels: Tensor,
    likelihood: Likelihood,
    *,
    keep_graph: bool,
) -> DefaultPredictionStrategy:
    covariance = train_prior_dist.lazy_covariance_matrix.evaluate_kernel()
    if isinstance(covariance, FeatureCovariance):
        train_prior_dist = type(train_prior_dist)(train_prior_dist.mean, covariance)
        if isinstance(likelihood(train_prior_dist, train_inputs).lazy_covariance_matrix, NoisyFeatureCovariance):
            return WeightSpacePredictionStrategy(train_inputs, train_prior_dist, train_labels, likelihood, keep_graph)
    return DefaultPredictionStrategy(train_inputs, train_prior_dist, train_labels, likelihood)


class WeightSpacePredictionStrategy(DefaultPredictionStrategy):
    """Holds the float64 posterior over the weights, and projects test features onto it."""

    def __init__(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Likelihood,
        keep_graph: bool,
    ) -> None:
        super().__init__(train_inputs, train_prior_dist, train_labels, likelihood)
        covariance = self.lik_train_train_covar
        prior = FullRank.standard(covariance.features.size(-1), like=covariance.features)
        with torch.set_grad_enabled(torch.is_grad_enabled() and (keep_graph or settings.detach_test_caches.off())):
            self.weights, _ = WhitenedRows.whiten(
                prior, covariance.features, self._targets(), offset=train_prior_dist.mean, noise=covariance.noise
            ).solve()

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        """Return the posterior mean and covariance at the test points."""
        features = finite_root(test_test_covar)
        if features is None:
            raise TypeError(f"The kernel was of low rank in training, but gave {type(test_test_covar).__name__} now.")
        mean, root = self.weights.predict(features)
        mean = mean + test_mean
        return mean, FeatureCovariance(root.expand(*mean.shape, -1))

    def get_fantasy_strategy(
        self,
        inputs: list[Tensor],
        targets: Tensor,
        full_inputs: list[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> DefaultPredictionStrategy:
        """Condition afresh on the old and new rows, which GPyTorch has already run through the model."""
        likelihood = self.likelihood.get_fantasy_likelihood(**kwargs)
        # An acquisition differentiates through the fantasies, whatever the setting for the caches of real rows.
        keep_graph = any(
            getattr(part, "requires_grad", False) for part in (*full_inputs, full_targets, *kwargs.values())
        )
        return _choose(full_inputs, full_output, full_targets, likelihood, keep_graph=keep_graph)

    def _targets(self) -> Tensor:
        targets = self.train_labels
        missing = targets.isnan()
        policy = settings.observation_nan_policy.value()
        if policy == "mask":  # GPyTorch drops a row from every batch if any batch lacks it.
            return targets.masked_fill(missing.reshape(-1, targets.size(-1)).any(0), torch.nan)
        if policy == "ignore" and missing.any():
            raise ValueError(
                f"The training targets hold nan at row {missing.nonzero()[0, -1].item()}. "
                "Drop it, or predict under gpytorch.settings.observation_nan_policy('mask')."
            )
        return targets
