"""Figure 2: twenty noisy points of a cubic."""

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch.distributions import Normal

from examples.paper.methods import build, predict
from examples.results_file import make_parser, save_figure, save_table
from gpytorch_dekl import fit
from gpytorch_dekl.plotting import plot_prediction

NOISE_VARIANCE = 9.0
THREE_SIGMA = 0.9973
PANELS = [("DE", 1), ("DEKL-I", 1), ("DEKL-O", 1), ("DKL-I", 5), ("DE", 5), ("DEKL-I", 5), ("DEKL-O", 5), ("DKL-O", 5)]


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=1000, help="full-batch steps")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    x = 8 * torch.rand(20, 1) - 4
    y = x[:, 0] ** 3 + NOISE_VARIANCE**0.5 * torch.randn(20)
    grid = torch.linspace(-6, 6, 241)
    inputs, grid_inputs = (((points - x.mean()) / x.std()).to(args.device) for points in (x, grid[:, None]))
    inside = (x.min() <= grid) & (grid <= x.max())

    figure, rows = Figure(figsize=(13, 6), layout="constrained"), []
    for ax, (method, count) in zip(figure.subplots(2, 4, sharex=True, sharey=True).flat, PANELS, strict=True):
        mll = build(method, inputs, noise=NOISE_VARIANCE / y.var(), num_learners=count)
        fit(mll, (inputs, ((y - y.mean()) / y.std()).to(args.device)), epochs=args.epochs)
        mean, variance = (part.cpu() for part in predict(mll, grid_inputs))
        with torch.no_grad():
            latent = mll.model(grid_inputs)
            model_variance = latent[..., 0].var(0, correction=0) if method == "DE" else latent.variance
        prediction = Normal(mean * y.std() + y.mean(), variance.sqrt() * y.std())
        model_variance = model_variance.cpu() * y.var()

        name = method if method.startswith("DKL") else f"{method}, {count} learner{'s' * (count > 1)}"
        plot_prediction(grid, prediction, model_variance=model_variance, level=THREE_SIGMA, ax=ax)
        ax.plot(grid, grid**3, color="black", linewidth=1)
        ax.scatter(x, y, color="C3", s=10, zorder=3)
        ax.set(title=name, ylim=(-150, 150))
        stddev = model_variance.sqrt()
        rows.append(
            {
                "Model": name,
                "Smallest model sd": stddev.min().item(),
                "Model sd among the data": stddev[inside].mean().item(),
                "Model sd beyond": stddev[~inside].mean().item(),
                "Error beyond": (prediction.mean - grid**3)[~inside].abs().mean().item(),
            }
        )
    save_figure(figure, args.output / "cubic.png")
    save_table(pd.DataFrame(rows).round(2), args.output / "cubic.md")


if __name__ == "__main__":
    main()
