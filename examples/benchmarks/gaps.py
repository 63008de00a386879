"""Error bars where data is missing: gaps in 1-D curves, the middle third of a column, and training sets of 50 rows."""

from functools import partial
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch.distributions import Normal

from examples.benchmarks.peers import STRESSED
from examples.benchmarks.runs import make_benchmark_parser, score
from examples.datasets import Split, load_uci, standard_splits, standardize
from examples.metrics import FORMATS, regression_scores
from examples.results_file import ResultsFile, grid, mean_table, save_figure, save_table
from gpytorch_dekl.plotting import plot_prediction

NOISE_STDDEV, NUM_ROWS, GRID = 0.1, 200, torch.linspace(-3, 3, 600)
# Each curve on (-3, 3), and its gap.
CURVES = {
    "sin 3x": (lambda x: (3 * x).sin(), (-1.0, 1.0)),
    "x³/10": (lambda x: x**3 / 10, (0.0, 1.5)),
    "x cos 2x": (lambda x: x * (2 * x).cos(), (-2.0, 0.0)),
    "tanh 2x + x²/5": (lambda x: (2 * x).tanh() + x**2 / 5, (-0.5, 1.0)),
}


def curve_split(name: str, seed: int) -> Split:
    """Return noisy rows outside the gap, and a noisy grid over the whole range to test on."""
    function, (low, high) = CURVES[name]
    torch.manual_seed(seed)
    x = (6 - (high - low)) * torch.rand(NUM_ROWS) - 3
    x = torch.cat([torch.where(x > low, x + high - low, x), GRID])
    y = function(x) + NOISE_STDDEV * torch.randn_like(x)
    return standardize(x[:, None], y, *torch.arange(len(x)).split([NUM_ROWS, len(GRID)]))


def curve_scores(name: str, data: Split, mean: torch.Tensor, variance: torch.Tensor) -> dict[str, float]:
    """Return the coverage of the gap, and the mean deviation outside it over the true noise."""
    low, high = CURVES[name][1]
    in_gap = (low < GRID) & (high > GRID)
    coverage = regression_scores(mean[in_gap], variance[in_gap], data.test_y[in_gap])["coverage"]
    ratio = variance[~in_gap].sqrt().mean() * data.y_scale / NOISE_STDDEV
    return {"coverage": coverage, "ratio": ratio.item()}


def run_curve(curve: str, method: str, seed: int, steps: int | None) -> dict[str, float]:
    data = curve_split(curve, seed)
    torch.manual_seed(seed)
    return curve_scores(curve, data, *score(method, data, steps)[1:])


def draw_curves(method: str, steps: int | None) -> Figure:
    """Draw the runs of the first seed."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    for ax, (name, (function, (low, high))) in zip(figure.subplots(2, 2).flat, CURVES.items(), strict=True):
        data = curve_split(name, 0)
        torch.manual_seed(0)
        _, mean, variance = score(method, data, steps)
        ax.plot(GRID, function(GRID), "k--", linewidth=1)
        ax.axvspan(low, high, color="0.93", zorder=0)
        prediction = Normal(mean * data.y_scale + data.y_mean, variance.sqrt() * data.y_scale)
        plot_prediction(GRID, prediction, ax=ax).set(title=name)
    return figure


def middle_thirds(dataset: str) -> list[Split]:
    """Return one split per column, which tests on the middle third of the rows in its order (Foong et al., 2019)."""
    x, y = load_uci(dataset)
    shuffled = torch.cat(standard_splits(len(y), 1)[0])
    x, y = x[shuffled], y[shuffled]
    thirds = (column.argsort(stable=True).tensor_split(3) for column in x.T)
    return [standardize(x, y, torch.cat([low, high]).sort().values, middle) for low, middle, high in thirds]


def fifty_rows(dataset: str, repeats: int) -> list[Split]:
    """Return splits that train on the first 50 rows of a standard split, and test on all others."""
    x, y = load_uci(dataset)
    return [standardize(x, y, *torch.cat(split).tensor_split([50])) for split in standard_splits(len(y), repeats)]


def report(curves: pd.DataFrame, gaps: pd.DataFrame, folder: Path) -> None:
    table = mean_table(curves, ["curve", "method"], {"coverage": "{:.0%}", "ratio": "{:.2f}"}, STRESSED)
    names = {"coverage": "Coverage in the gap", "ratio": "Deviation at the data, over the true noise"}
    save_table(table.rename(columns=names), folder / "curves.md")
    if len(gaps):
        table = mean_table(gaps, ["study", "data", "method"], FORMATS, STRESSED)
        save_table(table.drop(columns="seconds"), folder / "gaps.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="seeds of a curve, and training sets of 50 rows")
    parser.add_argument("--datasets", nargs="*", default=["concrete", "energy", "yacht"], help="UCI sets")
    parser.add_argument("--methods", nargs="+", choices=STRESSED, default=list(STRESSED), help="methods")
    args = parser.parse_args(argv)
    jobs, steps = grid(curve=CURVES, method=args.methods, seed=range(args.repeats)), args.steps
    curves = ResultsFile(args.output / "curves.csv").complete(jobs, partial(run_curve, steps=steps), steps=steps)
    save_figure(draw_curves(args.methods[0], steps), args.output / "curves.png")

    studies = {"Middle third": middle_thirds, "50 rows": partial(fifty_rows, repeats=args.repeats)}
    splits = {(study, name.capitalize()): make(name) for name in args.datasets for study, make in studies.items()}

    def run(study: str, data: str, method: str, split: int) -> dict:
        return score(method, splits[study, data][split], steps)[0]

    jobs = [
        job
        for (study, data), own in splits.items()
        for job in grid(study=[study], data=[data], method=args.methods, split=range(len(own)))
    ]
    report(curves, ResultsFile(args.output / "gaps.csv").complete(jobs, run, steps=steps), args.output)


if __name__ == "__main__":
    main()
