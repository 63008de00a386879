"""Error bars where data is missing: gaps in 1-D curves, the middle third of a column, and training sets of 50 rows."""

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch.distributions import Normal

from examples.benchmarks.accuracy import FORMATS
from examples.benchmarks.peers import STRESSED
from examples.benchmarks.runs import make_benchmark_parser, record, score
from examples.datasets import Split, load_uci, standard_splits, standardize
from examples.metrics import regression_scores
from examples.results_file import ResultsFile, save_figure, save_table, side_by_side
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


def curve_table(results: ResultsFile) -> pd.DataFrame:
    means = pd.DataFrame(results.find()).groupby(["curve", "method"], sort=False)[["coverage", "ratio"]].mean()
    cells = means["coverage"].map("{:.0%} / ".format) + means["ratio"].map("{:.2f}".format)
    return side_by_side(cells).reset_index()


def run_curves(results: ResultsFile, methods: list[str], repeats: int, steps: int | None) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    for ax, (name, (function, (low, high))) in zip(figure.subplots(2, 2).flat, CURVES.items(), strict=True):
        for seed, method in ((seed, method) for seed in range(repeats) for method in methods):
            key, is_drawn = {"curve": name, "method": method, "seed": seed}, (seed, method) == (0, methods[0])
            if (done := results.find({"steps": steps or 0}, **key)) and not is_drawn:
                continue
            data = curve_split(name, seed)
            _, mean, variance = score(method, data, seed, steps)
            if not done:
                results.append([{**key, "steps": steps or 0, **curve_scores(name, data, mean, variance)}])
            if is_drawn:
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


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="seeds of a curve, and training sets of 50 rows")
    parser.add_argument("--datasets", nargs="*", default=["concrete", "energy", "yacht"], help="UCI sets")
    parser.add_argument("--methods", nargs="+", choices=STRESSED, default=list(STRESSED), help="methods")
    args = parser.parse_args(argv)
    curves, results = ResultsFile(args.output / "curves.csv"), ResultsFile(args.output / "gaps.csv")
    save_figure(run_curves(curves, args.methods, args.repeats, args.steps), args.output / "curves.png")
    save_table(curve_table(curves), args.output / "curves.md")

    for dataset in args.datasets:
        studies = {"Middle third": middle_thirds(dataset), "50 rows": fifty_rows(dataset, args.repeats)}
        for study, splits in studies.items():
            for (split, data), method in ((split, method) for split in enumerate(splits) for method in args.methods):
                record(results, data, args.steps, study=study, data=dataset.capitalize(), method=method, split=split)
    if args.datasets:
        groups = pd.DataFrame(results.find()).groupby(["study", "data", "method"])
        rmse, nll, coverage = (
            groups[metric].mean().map(FORMATS[metric].format) for metric in ("rmse", "nll", "coverage")
        )
        table = (rmse + " / " + nll + " / " + coverage).unstack()[args.methods]
        save_table(table.reset_index(), args.output / "gaps.md")


if __name__ == "__main__":
    main()
