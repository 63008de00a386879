"""Predict the progress of diabetes with error bars, on data that ships with scikit-learn."""

import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from sklearn.datasets import load_diabetes
from sklearn.linear_model import BayesianRidge

from gpytorch_dekl import DEKL, MLPEnsemble, fit


def main() -> None:
    torch.manual_seed(0)
    x, y = (torch.as_tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
    train, validation, test = torch.randperm(len(y)).split([282, 60, 100])

    # fit never rescales data, so standardise it by the training rows.
    y_scale = y[train].std()
    x, y = (x - x[train].mean(0)) / x[train].std(0), (y - y[train].mean()) / y_scale

    model, likelihood = DEKL(MLPEnsemble(x.size(-1))), GaussianLikelihood()
    mll = VariationalELBO(likelihood, model, num_data=len(train))
    # Without validation data the noise would shrink to the training residual, and the intervals with it.
    history = fit(mll, (x[train], y[train]), validation=(x[validation], y[validation]), patience=50)
    with torch.no_grad():
        prediction = likelihood(model(x[test]))

    known = torch.cat([train, validation])
    linear = BayesianRidge().fit(x[known].numpy(), y[known].numpy()).predict(x[test].numpy(), return_std=True)

    print(f"Diabetes, {len(test)} test rows. DEKL kept epoch {history.best_epoch + 1} of {len(history)}.")
    print(f"{'':8}{'RMSE':>8}{'NLL':>8}{'95% coverage':>14}")
    report("DEKL", prediction.mean * y_scale, prediction.stddev * y_scale, y[test] * y_scale)
    report("Linear", *(torch.as_tensor(part) * y_scale for part in linear), y[test] * y_scale)


def report(name: str, mean: torch.Tensor, stddev: torch.Tensor, y: torch.Tensor) -> None:
    rmse = (mean - y).square().mean().sqrt()
    nll = -torch.distributions.Normal(mean, stddev).log_prob(y).mean()
    coverage = ((mean - y).abs() < 1.96 * stddev).float().mean()
    print(f"{name:8}{rmse:8.1f}{nll:8.2f}{coverage:14.0%}")


if __name__ == "__main__":
    main()
