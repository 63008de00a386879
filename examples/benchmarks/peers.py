"""The regressors of the comparison. Each one fits standardised rows and returns means and variances at the test rows.

Those that can overfit stop early on the last fifth of their rows, which come in random order.
"""

import copy
import math
from collections.abc import Callable

import gpytorch
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood, VariationalELBO
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples.paper.methods import SoftplusVarianceLikelihood, predict
from examples.stock_dkl import SparseGP
from gpytorch_dekl import (
    DEKL,
    DeepEnsemble,
    EnsembleLogLikelihood,
    HeteroscedasticGaussianLikelihood,
    MixedFeatures,
    MLPEnsemble,
    cross_fit,
)
from gpytorch_dekl.sklearn import DEKLRegressor

Moments = tuple[Tensor, Tensor]
MAX_EXACT_ROWS = 2000


def dekl(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    regressor = DEKLRegressor(num_steps=steps, progress=False, random_state=torch.initial_seed()).fit(x, y)
    mean, std = regressor.predict(test_x, return_std=True)
    return torch.from_numpy(mean), torch.from_numpy(std**2)


def cross_fitted(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    mixed = MixedFeatures(x.size(-1), embedding_size=0, batch_shape=[6])
    options = {"num_learners": 2, "features_per_learner": 2, "activation": nn.SiLU, "batch_shape": [6]}
    network = nn.Sequential(mixed, MLPEnsemble(mixed.out_features, (32, 32), **options))
    members = DEKL(network, num_features=4, num_outputs=2, batch_shape=[6])
    options = {"generator": torch.default_generator, "num_steps": steps, "progress": False}
    model, likelihood = cross_fit(members, HeteroscedasticGaussianLikelihood(), (x, y), **options)
    with torch.no_grad():
        prediction = likelihood(model(test_x))
        return prediction.mean, prediction.variance


def svgp_dkl(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    extractor = nn.Sequential(nn.Linear(x.size(-1), 250), nn.ReLU(), nn.Linear(250, 5))
    mll = VariationalELBO(_likelihood(), SparseGP(extractor, extractor(x[:100])), num_data=round(0.8 * len(y)))
    return _train_objective(mll, x, y, test_x, steps)


def deep_ensemble(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    model = DeepEnsemble(MLPEnsemble(x.size(-1), (50, 50), features_per_learner=2))
    return _train_objective(EnsembleLogLikelihood(SoftplusVarianceLikelihood(), model), x, y, test_x, steps)


def vbll_network(in_features: int, num_rows: int, hidden_sizes: tuple[int, ...] = (50, 50)) -> nn.Module:
    import vbll

    layers = []
    for fan_in, width in zip((in_features, *hidden_sizes), hidden_sizes, strict=False):
        layers += [nn.Linear(fan_in, width), nn.LeakyReLU()]
    head = vbll.Regression(hidden_sizes[-1], 1, regularization_weight=1 / num_rows)
    nn.init.constant_(head.noise_logdiag, -1.0)  # Its random start can be off by a factor of 10,000.
    return nn.Sequential(*layers, head)


def vbll(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    network = vbll_network(x.size(-1), round(0.8 * len(y)))

    def moments(x: Tensor) -> Moments:
        prediction = network(x).predictive
        return prediction.mean[:, 0], prediction.variance[:, 0]

    return _train(network, lambda x, y: network(x).train_loss_fn(y[:, None]), moments, x, y, test_x, steps)


def laplace(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    """A full Laplace approximation over a network's weights, with the best prior and noise on validation rows."""
    from laplace import Laplace

    # Its cost is cubic in the number of weights.
    network, end = nn.Sequential(nn.Linear(x.size(-1), 100), nn.ReLU(), nn.Linear(100, 1)), round(0.8 * len(y))

    def unit_moments(x: Tensor) -> Moments:
        return network(x)[:, 0], torch.ones(len(x))

    _train(network, lambda x, y: (network(x)[:, 0] - y).square().mean(), unit_moments, x, y, test_x, steps)
    posterior = Laplace(network.double(), "regression", subset_of_weights="all", hessian_structure="full")
    posterior.fit(DataLoader(TensorDataset(x[:end].double(), y[:end, None].double()), batch_size=256))

    def predict_with(precision: float, x: Tensor) -> Moments:
        """Its variances are for a noise of 1, and scale with it."""
        posterior.prior_precision = precision
        means, covariances = zip(*(posterior(rows) for rows in x.double().split(256)), strict=True)
        return torch.cat(means)[:, 0], 1 + torch.cat(covariances)[:, 0, 0]

    tried = []
    for precision in (0.01, 0.1, 1.0, 10.0, 100.0):
        mean, variance = predict_with(precision, x[end:])
        noise = ((y[end:] - mean).square() / variance).mean()
        tried.append(((noise * variance).log().mean().item(), precision, noise))
    _, precision, noise = min(tried)
    mean, variance = predict_with(precision, test_x)
    return mean, noise * variance


def ngboost(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    from ngboost import NGBRegressor

    x, y, end = x.double().numpy(), y.double().numpy(), round(0.8 * len(y))
    options = {"learning_rate": 0.04, "minibatch_frac": min(1.0, 4000 / end), "random_state": 0, "verbose": False}
    model = NGBRegressor(n_estimators=steps or 1000, **options)
    model.fit(x[:end], y[:end], X_val=x[end:], Y_val=y[end:], early_stopping_rounds=30)
    prediction = model.pred_dist(test_x.numpy(), max_iter=model.best_val_loss_itr + 1)
    return torch.from_numpy(prediction.loc), torch.from_numpy(prediction.var)


def catboost(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    """It predicts a mean and a variance."""
    from catboost import CatBoostRegressor

    x, y, end = x.numpy(), y.numpy(), round(0.8 * len(y))
    options = {"thread_count": 1, "verbose": False, "allow_writing_files": False, "early_stopping_rounds": 50}
    model = CatBoostRegressor(iterations=steps, loss_function="RMSEWithUncertainty", **options)
    model.fit(x[:end], y[:end], eval_set=(x[end:], y[end:]))
    return torch.from_numpy(model.predict(test_x.numpy())).unbind(-1)


def exact_gp(x: Tensor, y: Tensor, test_x: Tensor, steps: int | None) -> Moments:
    from botorch.models import SingleTaskGP
    from botorch.optim.fit import fit_gpytorch_mll_scipy
    from botorch.settings import validate_input_scaling

    # A line search that tries a tiny length scale would lose the kernel's Cholesky factor.
    matern = gpytorch.kernels.MaternKernel(ard_num_dims=x.size(-1), lengthscale_constraint=GreaterThan(0.01))
    kernel = gpytorch.kernels.ScaleKernel(matern)
    kernel.base_kernel.lengthscale = math.sqrt(x.size(-1))
    parts = {"covar_module": kernel, "likelihood": _likelihood(), "outcome_transform": None}
    with validate_input_scaling(False):
        model = SingleTaskGP(x.double(), y.double()[:, None], **parts)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    with gpytorch.settings.max_cholesky_size(MAX_EXACT_ROWS):
        fit_gpytorch_mll_scipy(mll, options={"maxiter": steps or 30, "ftol": 1e-4})
        return predict(mll.eval(), test_x.double())


METHODS = {
    "DEKLRegressor": dekl,
    "`cross_fit`": cross_fitted,
    "SVGP-DKL": svgp_dkl,
    "Exact GP": exact_gp,
    "Deep ensemble": deep_ensemble,
    "vbll": vbll,
    "NGBoost": ngboost,
}
# Those that also run where data is missing or unclean.
STRESSED = {"DEKLRegressor": dekl, "Exact GP": exact_gp, "CatBoost": catboost}
# The peers of fit and refine.
BESIDE_REFINE = {"SVGP-DKL": svgp_dkl, "vbll": vbll, "laplace-torch": laplace}


def _likelihood() -> GaussianLikelihood:
    likelihood = GaussianLikelihood(noise_constraint=GreaterThan(1e-6))
    likelihood.noise = 0.1
    return likelihood


def _train_objective(mll: MarginalLogLikelihood, *arguments: object) -> Moments:
    return _train(mll, lambda x, y: -mll(mll.model(x), y), lambda x: predict(mll, x), *arguments)


def _train(
    module: nn.Module, loss: Callable, moments: Callable, x: Tensor, y: Tensor, test_x: Tensor, steps: int | None
) -> Moments:
    """Run Adam at 0.01 on a cosine schedule, and predict from the state with the best validation NLL."""
    end, large = round(0.8 * len(y)), len(y) > 3000
    # At least as many steps as DEKLRegressor takes, of the same size.
    steps, batch_size = steps or max(1500, round(22 * math.sqrt(len(y)))), 256 if large else 128
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    best, state, batches = math.inf, None, []
    for left in reversed(range(steps)):
        batches = batches or list(torch.randperm(end).tensor_split(max(1, round(end / batch_size))))
        rows = batches.pop()
        optimizer.zero_grad()
        loss(x[rows], y[rows]).backward()
        optimizer.step()
        schedule.step()
        if left % math.ceil(steps / 30) == 0:
            with torch.no_grad():
                module.eval()
                mean, variance = moments(x[end:])
                module.train()
            if (nll := nn.functional.gaussian_nll_loss(mean, y[end:], variance, eps=0).item()) < best:
                best, state = nll, copy.deepcopy(module.state_dict())
    module.load_state_dict(state)
    module.eval()
    with torch.no_grad():
        return moments(test_x)
