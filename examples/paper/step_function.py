"""The DKL supplement's step function with many discontinuities."""

from itertools import pairwise

import gpytorch
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Normal

from examples.metrics import in_own_units
from examples.paper.methods import predict
from examples.paper.supplement import Rows, train
from examples.results_file import ResultsFile, make_parser, save_figure, save_table
from examples.stock_dkl import SparseGP
from gpytorch_dekl import DEKL, MLPEnsemble, evaluate
from gpytorch_dekl.plotting import plot_prediction

METHODS = ("RBF GP", "SM GP", "DKL-SM", "DEKL")
WIDTHS = (1000, 1000, 500, 50)
NUM_STEPS, NOISE_STDDEV = 20, 0.05
# The networks see x on this scale, on which their initial weights already vary from one step to the next.
INPUT_SCALE = 10


def step_function(x: Tensor) -> Tensor:
    """Return twenty levels of equal width on (-1, 1). The supplement does not give its own."""
    levels = torch.randn(NUM_STEPS, generator=torch.Generator().manual_seed(0))
    return ((levels - levels.mean()) / levels.std())[torch.bucketize(x, torch.linspace(-1, 1, NUM_STEPS + 1)[1:-1])]


def draw(num_rows: int, device: str) -> Rows:
    x = 2 * torch.rand(num_rows) - 1
    return (INPUT_SCALE * x[:, None]).to(device), (step_function(x) + NOISE_STDDEV * torch.randn(num_rows)).to(device)


def spectral_mixture(num_dims: int) -> gpytorch.kernels.Kernel:
    kernel = gpytorch.kernels.SpectralMixtureKernel(num_mixtures=4, ard_num_dims=num_dims)
    kernel.mixture_weights = torch.full((4,), 0.25)
    kernel.mixture_means = 0.5 * torch.rand(4, 1, num_dims) + 0.01
    kernel.mixture_scales = 0.5 * torch.rand(4, 1, num_dims) + 0.1
    return kernel


def build(method: str) -> nn.Module:
    if method == "DEKL":  # The DKL network, partitioned into five learners.
        return DEKL(MLPEnsemble(1, [width // 5 for width in WIDTHS], features_per_learner=2))
    if method == "DKL-SM":
        hidden = [layer for sizes in pairwise((1, *WIDTHS)) for layer in (nn.Linear(*sizes), nn.ReLU())]
        return SparseGP(nn.Sequential(*hidden, nn.Linear(WIDTHS[-1], 2)), torch.randn(100, 2), spectral_mixture(2))
    inducing_points = INPUT_SCALE * torch.linspace(-1, 1, 200)[:, None]
    return SparseGP(nn.Identity(), inducing_points, spectral_mixture(1) if method == "SM GP" else None)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=60_000, help="training rows")
    parser.add_argument("--epochs", type=int, default=12, help="epochs of every model")
    args = parser.parse_args(argv)
    results, curves = ResultsFile(args.output / "step_function.csv"), ResultsFile(args.output / "step_curves.csv")
    torch.manual_seed(0)
    parts = [draw(num_rows, args.device) for num_rows in (args.rows, 2000, 2000)]
    grid, settings = torch.linspace(-1, 1, 600), {"rows": args.rows, "epochs": args.epochs}
    for method in METHODS:
        if results.find(settings, method=method):
            continue
        torch.manual_seed(0)
        # In float32, the covariance of 200 close inducing points has no Cholesky factor.
        dtype = torch.float64 if method.endswith("GP") else torch.float32
        data, validation, test = ((x.to(dtype), y.to(dtype)) for x, y in parts)
        mll, seconds = train(build(method), data, validation, epochs=args.epochs, batch_size=256)
        mean, variance = predict(mll, INPUT_SCALE * grid[:, None].to(test[0]))
        points = zip(grid.tolist(), mean.tolist(), variance.sqrt().tolist(), strict=True)
        curves.append([{"method": method, "x": x, "mean": m, "stddev": s} for x, m, s in points])
        scores = in_own_units(evaluate(mll.model, mll.likelihood, test))
        results.append([{"method": method, **settings, **scores, "seconds": round(seconds)}])

    figure = Figure(figsize=(12, 6), layout="constrained")
    for ax, method in zip(figure.subplots(2, 2, sharex=True, sharey=True).flat, METHODS, strict=True):
        x, mean, stddev = torch.tensor(pd.DataFrame(curves.find(method=method))[["x", "mean", "stddev"]].to_numpy()).T
        ax.plot(grid, step_function(grid), color="black", linewidth=0.7)
        plot_prediction(x, Normal(mean, stddev), ax=ax).set(title=method)
    save_figure(figure, args.output / "step_function.png")
    table = pd.DataFrame(results.find()).drop(columns=list(settings))
    save_table(table.round(3), args.output / "step_function.md")


if __name__ == "__main__":
    main()
