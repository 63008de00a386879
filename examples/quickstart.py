"""Estimate the value of handwritten digits with error bars, on data that ships with scikit-learn."""

import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from sklearn.datasets import load_digits
from sklearn.linear_model import BayesianRidge
from torch.distributions import Normal

from gpytorch_dekl import DEKL, MLPEnsemble, Scores, evaluate, fit, refine


def main() -> None:
    torch.manual_seed(0)
    x, y = (torch.as_tensor(array, dtype=torch.float32) for array in load_digits(return_X_y=True))
    train, test = torch.randperm(len(y)).tensor_split([1300])
    rows, test_rows = (x[train], y[train]), (x[test], y[test])

    model, likelihood = DEKL(MLPEnsemble(x.size(-1))), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, num_data=len(train)), rows)
    refined, refined_likelihood = refine(model, likelihood, rows)

    linear = BayesianRidge().fit(x[train].numpy(), y[train].numpy()).predict(x[test].numpy(), return_std=True)
    scores = {
        "Linear": Scores.of(Normal(*map(torch.as_tensor, linear)), y[test]),
        "DEKL": evaluate(model, likelihood, test_rows),
        "Refined": evaluate(refined, refined_likelihood, test_rows),
    }

    print(f"The value of a digit from its 64 pixels, on {len(test)} test images.")
    print(f"{'':8}{'RMSE':>8}{'NLL':>8}{'95% coverage':>14}")
    for name, score in scores.items():
        print(f"{name:8}{score.rmse:8.2f}{score.nll:8.2f}{score.coverage:14.0%}")


if __name__ == "__main__":
    main()
