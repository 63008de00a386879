"""Make Tables 1 and 2 and Figures 3 to 8 from the result files of ``examples.paper.uci``."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from examples.paper.methods import METHODS
from examples.results_file import make_parser, save_figure, save_table
from gpytorch_dekl.plotting import plot_correlation

PUBLISHED = pd.read_csv(Path(__file__).with_name("published.csv"), index_col=["dataset", "method"])
ENSEMBLES = ("DE", "DEKL-I", "DEKL-O")
HALF_OF_LAST_DIGIT = 0.005  # The paper prints two decimals.


def score_table(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return our mean scores, each above the paper's. Bold is worse by more than the paper's deviation."""
    rows = []
    for dataset, own_runs in runs.groupby("dataset"):
        here, there = ({"Data set": dataset.capitalize(), "Source": source} for source in ("Here", "Paper"))
        for method in METHODS:
            theirs, deviation = PUBLISHED.loc[(dataset, method), [metric, f"{metric}_sd"]]
            ours = own_runs.loc[own_runs["method"] == method, metric].mean()
            decimals = 2 if metric == "nll" or not ours < 0.1 else 3 if ours > 0.01 else 5
            text = "not run" if np.isnan(ours) else f"{ours:.{decimals}f}"
            is_worse = ours > theirs + deviation + HALF_OF_LAST_DIGIT
            here[method], there[method] = f"**{text}**" if is_worse else text, f"{theirs:.2f}"
        rows += [here, there]
    return pd.DataFrame(rows)


def wide_start_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the scores of the runs whose Σ started at I, with their deviations over the splits."""
    scores = runs.assign(dataset=runs["dataset"].str.capitalize()).groupby(["dataset", "method"])[["rmse", "nll"]]
    table = scores.agg(["mean", "std"]).map("{:.3f}".format)
    table.columns = ["rmse", "The RMSE's deviation", "nll", "The NLL's deviation"]
    return table.reset_index(names=["Data set", "Method"])


def mean_correlation(runs: pd.DataFrame) -> torch.Tensor:
    """Average the five learners' correlation matrices over the splits."""
    pairs = np.nanmean([np.array(text.split(), dtype=float) for text in runs["correlations"]], axis=0)
    upper = torch.zeros(5, 5).index_put(torch.triu_indices(5, 5, offset=1).unbind(), torch.tensor(pairs).float())
    return upper + upper.T + torch.eye(5)


def report_correlations(runs: pd.DataFrame, folder: Path) -> None:
    groups = runs[runs["method"].isin(ENSEMBLES)].groupby(["dataset", "method"])
    matrices = {key: mean_correlation(group) for key, group in groups}
    names = sorted({dataset for dataset, _ in matrices})
    figure = Figure(figsize=(7.5, 2.3 * len(names)), layout="constrained")
    axes = figure.subplots(len(names), len(ENSEMBLES), squeeze=False)
    for (dataset, method), matrix in matrices.items():
        ax = plot_correlation(matrix, ax=axes[names.index(dataset), ENSEMBLES.index(method)])
        ax.set(title=f"{dataset.capitalize()}, {method}", xlabel="", ylabel="", xticks=[], yticks=[])
    save_figure(figure, folder / "correlations.png")


def report_learners(runs: pd.DataFrame, fewer: pd.DataFrame, folder: Path) -> None:
    """Plot the scores against the number of learners. The point for five comes from the same splits of the tables."""
    keys = ["dataset", "method", "split"]
    runs = pd.concat([fewer, runs.merge(fewer[keys].drop_duplicates())])
    figure = Figure(figsize=(2.7 * runs["dataset"].nunique(), 5), layout="constrained")
    columns = figure.subplots(2, runs["dataset"].nunique(), sharex=True, squeeze=False).T
    for axes, (dataset, own_runs) in zip(columns, runs.groupby("dataset"), strict=True):
        for ax, metric in zip(axes, ("rmse", "nll"), strict=True):
            means = own_runs.pivot_table(metric, index="num_learners", columns="method")
            for method, style in zip(means, ("C3o-", "C2s:", "C0^--", "C1v-", "C4d-"), strict=False):
                ax.plot(means[method], style, label=method, markersize=4)
            ax.set(ylabel=metric.upper(), xticks=means.index)
        axes[0].set(title=dataset.capitalize())
        axes[1].set(xlabel="Learners")
    columns[0, 0].legend()
    save_figure(figure, folder / "learners.png")


def main(argv: list[str] | None = None) -> None:
    folder = make_parser(__doc__).parse_args(argv).output
    if not (folder / "uci.csv").exists():
        raise SystemExit(
            f"{folder} has no uci.csv. Run python -m examples.paper.uci first, or choose another --output."
        )
    runs = pd.read_csv(folder / "uci.csv")
    for metric in ("rmse", "nll"):
        save_table(score_table(runs, metric), folder / f"{metric}.md")
    if runs["method"].isin(ENSEMBLES).any():
        report_correlations(runs, folder)
    if (folder / "wide_start.csv").exists():
        save_table(wide_start_table(pd.read_csv(folder / "wide_start.csv")), folder / "wide_start.md")
    if (folder / "learners.csv").exists():
        report_learners(runs, pd.read_csv(folder / "learners.csv"), folder)


if __name__ == "__main__":
    main()
