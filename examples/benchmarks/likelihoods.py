"""Each likelihood under fit, refine and cross_fit, on a curve with a gap. Finished runs are skipped.

The targets are drawn from the likelihood itself, in units far from 1 where it has any. The score is how often the 95%
interval of the latent function holds the true one in the gap, and how often that of y holds a new target in the data.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gpytorch
import pandas as pd
import torch
from gpytorch import likelihoods
from gpytorch.mlls import VariationalELBO
from torch import Tensor, distributions

from examples.benchmarks.runs import make_benchmark_parser
from examples.metrics import coverage
from examples.results_file import ResultsFile, grid, mean_table, save_table, side_by_side
from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    CountLikelihood,
    HeteroscedasticGaussianLikelihood,
    MLPEnsemble,
    cross_fit,
    fit,
    refine,
)

METHODS = ("fit", "refine", "cross_fit")
NUM_ROWS, NUM_TEST, NUM_DRAWS = 400, 1000, 400


class Case(NamedTuple):
    """A likelihood for given targets, the latent values for a curve of about 1, and the targets' distribution."""

    likelihood: Callable[[Tensor, Tensor], likelihoods.Likelihood]
    latent: Callable[[Tensor], Tensor]
    targets: Callable[[Tensor, Tensor], distributions.Distribution]
    num_outputs: int | None = None
    has_gaps: bool = False


def stddev_at(x: Tensor) -> Tensor:
    return 2 + 18 * x[:, 0].sigmoid()


def real(curve: Tensor) -> Tensor:
    return 500 + 40 * curve


def three_logits(curve: Tensor) -> Tensor:
    return torch.stack([2 * curve, 0 * curve, -2 * curve], dim=-1)


CASES = {
    "Gaussian": Case(lambda *_: likelihoods.GaussianLikelihood(), real, lambda _, f: distributions.Normal(f, 8)),
    "Multitask, with NaN": Case(
        lambda *_: likelihoods.MultitaskGaussianLikelihood(2),
        lambda curve: torch.stack([real(curve), -20 * curve], dim=-1),
        lambda _, f: distributions.Normal(f, 8),
        num_outputs=2,
        has_gaps=True,
    ),
    "Fixed noise": Case(
        lambda x, _: likelihoods.FixedNoiseGaussianLikelihood(stddev_at(x).square()),
        real,
        lambda x, f: distributions.Normal(f, stddev_at(x)),
    ),
    "Heteroscedastic": Case(
        lambda *_: HeteroscedasticGaussianLikelihood(), real, lambda x, f: distributions.Normal(f, stddev_at(x)), 2
    ),
    "Student-t": Case(
        lambda *_: likelihoods.StudentTLikelihood(), real, lambda _, f: distributions.StudentT(2.5, f, 5)
    ),
    "Laplace": Case(lambda *_: likelihoods.LaplaceLikelihood(), real, lambda _, f: distributions.Laplace(f, 5)),
    "Beta": Case(
        lambda *_: likelihoods.BetaLikelihood(),
        lambda curve: 1.5 * curve,
        lambda _, f: distributions.Beta(40 * f.sigmoid() + 1, 40 * (-f).sigmoid() + 1),
    ),
    "Count": Case(
        lambda *_: CountLikelihood(),
        lambda curve: 4 + curve,
        lambda _, f: distributions.NegativeBinomial(10, logits=f - torch.tensor(10).log()),
    ),
    "Poisson": Case(
        lambda *_: likelihoods.PoissonLikelihood(),
        lambda curve: 150 + 60 * curve,
        lambda _, f: distributions.Poisson(f),
    ),
    "Negative binomial": Case(
        lambda *_: likelihoods.NegativeBinomialLikelihood(),
        lambda curve: 40 + 25 * curve,
        lambda _, f: distributions.NegativeBinomial(f / 3, probs=0.75),
    ),
    "Bernoulli": Case(
        lambda *_: likelihoods.BernoulliLikelihood(),
        lambda curve: 1.5 * curve,
        lambda _, f: distributions.Bernoulli(torch.special.ndtr(f)),
    ),
    "Categorical": Case(
        lambda *_: CategoricalLikelihood(3), three_logits, lambda _, f: distributions.Categorical(logits=f), 3
    ),
    "Dirichlet": Case(
        lambda _, y: likelihoods.DirichletClassificationLikelihood(y, learn_additional_noise=True),
        three_logits,
        lambda _, f: distributions.Categorical(logits=f),
    ),
}
LABELS = ("Bernoulli", "Categorical", "Dirichlet")


def draw(case: Case, num_rows: int, *, in_gap: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Return inputs, latent values and targets. The data lie between 1 and 4 on either side of the gap."""
    x = 2 * torch.rand(num_rows, 2) - 1
    x[:, 0] = x[:, 0] if in_gap else x[:, 0].sign() + 3 * x[:, 0]
    f = case.latent((2 * x[:, 0]).sin())
    return x, f, case.targets(x, f).sample()


def train(name: str, method: str, x: Tensor, y: Tensor, steps: int | None) -> tuple[DEKL, likelihoods.Likelihood]:
    case, likelihood = CASES[name], CASES[name].likelihood(x, y)
    y = y.masked_fill(torch.rand(y.shape) < 0.3, torch.nan) if case.has_gaps else y
    y, batch_shape = (likelihood.transformed_targets, [3]) if name == "Dirichlet" else (y, [])
    if method == "cross_fit":
        members = DEKL(MLPEnsemble(2, features_per_learner=2, batch_shape=[6]), num_outputs=case.num_outputs)
        return cross_fit(members, likelihood, (x, y), num_steps=steps, progress=False)
    model = DEKL(MLPEnsemble(2), num_outputs=case.num_outputs, batch_shape=batch_shape)
    with gpytorch.settings.observation_nan_policy("fill" if case.has_gaps else "ignore"):
        mll = VariationalELBO(likelihood, model, num_data=len(x))
        fit(mll, (x, y), callback=lambda history: len(history) == steps, progress=False)
    return (model, likelihood) if method == "fit" else refine(model, likelihood, (x, y), progress=False)


@torch.no_grad()
def score(name: str, model: DEKL, likelihood: Any) -> dict[str, float]:
    """Return the two coverages, and the RMSE of the latent mean in the data over that function's own deviation.

    Labels have no interval of y, so theirs is that of the first class's probability, which stands for the function.
    """
    case, found = CASES[name], {}
    for place in ("data", "gap"):
        x, f, y = draw(case, NUM_TEST, in_gap=place == "gap")
        latent = model(x)
        draws = torch.normal(*(part.expand(NUM_DRAWS, *part.shape) for part in (latent.mean, latent.stddev)))
        values = draws[..., 0] if name == "Heteroscedastic" else draws
        if name == "Bernoulli":
            values, f = torch.special.ndtr(draws), torch.special.ndtr(f)
        elif name in LABELS:
            values, f = (draws.mT if name == "Dirichlet" else draws).softmax(-1)[..., 0], f.softmax(-1)[:, 0]
        if place == "data":
            found["error"] = ((values.mean(0) - f) / f.std(0)).square().mean().sqrt().item()
        if place == "data" and name not in LABELS:
            noise = {"noise": stddev_at(x).square()} if name == "Fixed noise" else {}
            values, f = likelihood.forward(draws, **noise).sample(), y
        low, high = values.quantile(torch.tensor([0.025, 0.975]), dim=0)
        found[place] = coverage(low.numpy(), high.numpy(), f.numpy())
    return found


def report(runs: pd.DataFrame, folder: Path) -> None:
    table = mean_table(runs, ["likelihood", "method"], {"data": "{:.0%}", "gap": "{:.0%}"}, METHODS)
    for place in ("data", "gap"):
        wide = side_by_side(table, place).rename(columns={method: f"`{method}`" for method in METHODS})
        save_table(wide, folder / f"likelihoods_{place}.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--likelihoods", nargs="+", choices=CASES, default=list(CASES), help="likelihoods")
    parser.add_argument("--seeds", type=int, default=3, help="data sets for each")
    parser.add_argument("--first-seed", type=int, default=0, help="the method was developed from 10")
    args = parser.parse_args(argv)

    def run(likelihood: str, method: str, seed: int) -> dict:
        x, _, y = draw(CASES[likelihood], NUM_ROWS)
        return score(likelihood, *train(likelihood, method, x, y, args.steps))

    jobs = grid(seed=range(args.first_seed, args.first_seed + args.seeds), likelihood=args.likelihoods, method=METHODS)
    report(ResultsFile(args.output / "likelihoods.csv").complete(jobs, run, steps=args.steps), args.output)


if __name__ == "__main__":
    main()
