"""Time one round of an online search: condition on a new point, then choose the next by Thompson sampling."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
import torch
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from torch import Tensor

from examples.benchmarks.measure import interleaved_medians, seconds
from examples.benchmarks.optimization import fit_gp
from examples.results_file import make_parser, save_table
from gpytorch_dekl.botorch import fit_surrogate

FUNCTION = Hartmann(noise_std=0.05, negate=True)


def one_round(model: Model, new_points: Iterator[Tensor]) -> None:
    X = next(new_points)[None]
    model = model.condition_on_observations(X, FUNCTION(X)[:, None])
    options = {"options": {"maxiter": 30}, "retry_on_optimization_warning": False}
    optimize_acqf(PathwiseThompsonSampling(model), FUNCTION.bounds, q=1, num_restarts=4, raw_samples=512, **options)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--rows", nargs="+", type=int, default=[500, 5000], help="observations seen before")
    parser.add_argument("--rounds", type=int, default=3, help="timings of each model")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    X = torch.rand(max(args.rows) + args.rounds, 6, dtype=torch.float64)
    Y = FUNCTION(X)[:, None]
    # Both learn their hyperparameters from the first rows only, which does not change what a round costs.
    first, rows = min(*args.rows, 200) - 1, []
    surrogate, fitted = (fit(X[:first], Y[:first], bounds=FUNCTION.bounds) for fit in (fit_surrogate, fit_gp))
    for count in args.rows:
        gp = SingleTaskGP(X[:count], Y[:count], covar_module=fitted.covar_module, likelihood=fitted.likelihood)
        models = surrogate.condition_on_observations(X[first:count], Y[first:count]), gp
        for model in models:
            model.posterior(X[:1])  # Fills the GP's cache, as an earlier round would have.
        calls = [partial(one_round, model, iter(X[-args.rounds :])) for model in models]
        ours, theirs = interleaved_medians(seconds, calls, args.rounds)
        cells = {"DEKLSurrogate, seconds": f"{ours:.2f}", "SingleTaskGP, seconds": f"{theirs:.2f}"}
        rows.append({"observations": f"{count:,}", **cells})
    save_table(pd.DataFrame(rows), args.output / "online.md")


if __name__ == "__main__":
    main()
