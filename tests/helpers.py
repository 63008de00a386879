"""Hand-built GPyTorch models, and dense float64 algebra that shares no code with the package."""

import sys
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from gpytorch.variational import CholeskyVariationalDistribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from examples import datasets
from gpytorch_dekl import DEKL, DEKLVariationalStrategy, MLPEnsemble

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def needs_data(*names):
    missing = [name for name in names if not (datasets.data_folder() / name).exists()]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} not in the data folder; see docs/data.md")


def unpublished(tables):
    """Return the names of the tables that no page of the manual has, as they are, below their comment."""
    manual = "".join(
        page.read_text(encoding="utf-8") + "\n" for page in Path(__file__).parents[1].glob("docs/results/*.md")
    )
    return [
        path.name for path in tables if f"<!-- {path.name} -->\n\n{path.read_text(encoding='utf-8')}\n" not in manual
    ]


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood, kernel, mean=None):
        super().__init__(x, y, likelihood)
        self.mean_module = mean or gpytorch.means.ZeroMean()
        self.covar_module = kernel

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Variational(gpytorch.models.ApproximateGP):
    def __init__(
        self, kernel, num_features, *, family=CholeskyVariationalDistribution, batch_shape=(), wrap=None, **options
    ):
        q = family(num_features, batch_shape=torch.Size(batch_shape))
        strategy = DEKLVariationalStrategy(self, q, **options)
        super().__init__(wrap(strategy) if wrap else strategy)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = kernel

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def regression_data(num_rows=60, width=3, dtype=torch.float64, batch_shape=()):
    x = torch.randn(*batch_shape, num_rows, width, dtype=dtype)
    return x, x[..., 0].sin() + 0.1 * torch.randn_like(x[..., 0])


def sliding_windows(num_rows, width):
    """Return windows of an autoregressive series, and the mean of the 12 steps after each."""
    series = 0.44 * torch.randn(num_rows + width + 11)
    for step in range(1, len(series)):
        series[step] += 0.9 * series[step - 1]
    windows = series.unfold(0, width + 12, 1)
    return windows[:, :width].contiguous(), windows[:, width:].mean(-1)


def network(width=3, dtype=torch.float64, **options):
    return MLPEnsemble(width, (8,), dtype=dtype, **options)


def elbo(model=None, num_data=60, batch_shape=(), dtype=torch.float64, **options):
    model = model or DEKL(network(dtype=dtype, batch_shape=batch_shape))
    likelihood = GaussianLikelihood(batch_shape=torch.Size(batch_shape)).to(dtype)
    return VariationalELBO(likelihood, model, num_data=num_data, **options)


def gaussian(noise, dtype=torch.float64):
    likelihood = GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive()).to(dtype)
    likelihood.noise = noise
    return likelihood


def scramble(model):
    """Move q well away from its start."""
    model.variational_strategy.kl_divergence()
    with torch.no_grad():
        for parameter in model.variational_parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def state(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def calls(module):
    """Return a list that gains the number of rows of each later call of the module."""
    rows = []
    module.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[:-1].numel()))
    return rows


def dense_normal(mean, covariance):
    return torch.distributions.MultivariateNormal(mean.double(), covariance.double())


def dense_gp(covariance, y, noise):
    """Return the log evidence of the first len(y) points, and the posterior mean and covariance of the others."""
    n = y.size(-1)
    covariance, y = covariance.double(), y.double()
    train = covariance[..., :n, :n] + torch.diag_embed(noise * torch.ones_like(y))
    gain = torch.linalg.solve(train, covariance[..., :n, n:]).mT
    evidence = dense_normal(torch.zeros_like(y), train).log_prob(y)
    return evidence, (gain @ y[..., None])[..., 0], covariance[..., n:, n:] - gain @ covariance[..., :n, n:]


def gram(features):
    return features.double() @ features.double().mT


def collinear_problem(num_rows=900, num_test=7):
    """Return float32 features of size 30 that differ by 1e-4 of that, and targets with noise variance 1e-4."""
    features = 30 * (torch.randn(num_rows + num_test, 1) + 1e-4 * torch.randn(num_rows + num_test, 5))
    return features, features[:num_rows].mean(-1) / 30 + 0.01 * torch.randn(num_rows)


class LargestTensor(TorchFunctionMode):
    """Records the most memory, in elements, behind any tensor that a torch function returns, unless it is mapped."""

    numel = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = torch.func.debug_unwrap(result).untyped_storage()
            if storage.resizable():
                self.numel = max(self.numel, storage.nbytes() // result.element_size())
        return result


class Reads(TorchDispatchMode):
    """Counts the operations that bring a tensor's value to Python, each of which would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += any(name in str(function) for name in ("local_scalar", "nonzero", "equal", "check_errors"))
        return function(*args, **(kwargs or {}))
