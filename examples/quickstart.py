"""Estimate the value of handwritten digits with error bars, on data that ships with scikit-learn."""

import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from sklearn.datasets import load_digits
from sklearn.linear_model import BayesianRidge
from torch.distributions import Normal

from gpytorch_dekl import DEKL, MLPEnsemble, fit, refine


def main() -> None:
    torch.manual_seed(0)
    x, y = (torch.as_tensor(array, dtype=torch.float32) for array in load_digits(return_X_y=True))
    train, test = torch.randperm(len(y)).tensor_split([1300])
    rows = x[train], y[train]

    model, likelihood = DEKL(MLPEnsemble(x.size(-1))), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, num_data=len(train)), rows)
    refined, refined_likelihood = refine(model, likelihood, rows)

    linear = BayesianRidge().fit(x[train].numpy(), y[train].numpy()).predict(x[test].numpy(), return_std=True)
    with torch.no_grad():
        predictions = {
            "Linear": Normal(*map(torch.as_tensor, linear)),
            "DEKL": likelihood(model(x[test])),
            "Refined": refined_likelihood(refined(x[test])),
        }

    print(f"The value of a digit from its 64 pixels, on {len(test)} test images.")
    print(f"{'':8}{'RMSE':>8}{'NLL':>8}{'95% coverage':>14}")
    for name, prediction in predictions.items():
        error, stddev = prediction.mean - y[test], prediction.stddev
        rmse = error.square().mean().sqrt()
        nll = -Normal(0, stddev).log_prob(error).mean()
        coverage = (error.abs() < 1.96 * stddev).float().mean()
        print(f"{name:8}{rmse:8.2f}{nll:8.2f}{coverage:14.0%}")


if __name__ == "__main__":
    main()
