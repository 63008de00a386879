"""Thompson sampling in batches from Protein's 45,730 structures, for the lowest RMSD. Finished runs are skipped."""

import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from botorch.models.model import Model
from botorch.sampling.pathwise import draw_matheron_paths
from torch import Tensor

from examples.benchmarks.optimization import BLIND, EXACT, METHODS, OURS, fit_gp
from examples.benchmarks.search_problems import Screen
from examples.datasets import load_uci
from examples.results_file import ResultsFile, grid, make_parser, mean_table, save_table
from gpytorch_dekl.botorch import fit_surrogate

BATCH_SIZE, CHUNK_SIZE = 50, 2048


@torch.no_grad()
def thompson_batch(model: Model, candidates: Tensor) -> Tensor:
    """Return the place of each sampled function's best candidate, among those that no earlier function took."""
    paths = draw_matheron_paths(model, sample_shape=torch.Size([BATCH_SIZE]))
    values, places = torch.cat([paths(chunk) for chunk in candidates.split(CHUNK_SIZE)], dim=-1), []
    for sampled in values:
        places.append(sampled.argmax())
        values[:, places[-1]] = -torch.inf
    return torch.stack(places)


def search(screen: Screen, method: str, seed: int, num_seen: int, num_batches: int) -> dict:
    """Return how many of the best 1% the batches found, and the processor time with a fit before each batch."""
    (X, Y), model, start = screen.blind(num_seen, seed), None, time.process_time()
    for _ in range(num_batches):
        if method == OURS:
            model = fit_surrogate(X, Y, bounds=screen.bounds)
        elif method == EXACT:
            model = fit_gp(X, Y, bounds=screen.bounds, start=model)
        places = torch.arange(BATCH_SIZE) if method == BLIND else thompson_batch(model, screen.X[screen.untested])
        new_X, new_Y = screen.take(places)
        X, Y = torch.cat([X, new_X]), torch.cat([Y, new_Y])
    found = (Y[num_seen:] >= screen.Y.quantile(0.99)).sum().item()
    return {"found": found, "seconds": time.process_time() - start}


def report(runs: pd.DataFrame, folder: Path) -> None:
    found = runs.groupby("method")["found"]
    runs = runs.assign(fewest=found.transform("min"), most=found.transform("max"))
    formats = {"found": "{:.1f}", "fewest": "{:.0f}", "most": "{:.0f}", "seconds": "{:.0f}"}
    table = mean_table(runs, ["method"], formats, METHODS)
    save_table(table.rename(columns={"found": "Found, on average"}), folder / "large_screen.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--seeds", type=int, default=3, help="repeats of each search")
    parser.add_argument("--seen", type=int, default=3000, help="random observations at the start")
    parser.add_argument("--batches", type=int, default=3, help="batches in a search")
    args = parser.parse_args(argv)
    structures, rmsd = load_uci("protein")
    run = partial(search, Screen(structures, -rmsd), num_seen=args.seen, num_batches=args.batches)
    results, jobs = ResultsFile(args.output / "large_screen.csv"), grid(seed=range(args.seeds), method=METHODS)
    report(results.complete(jobs, run, seen=args.seen, batches=args.batches), args.output)


if __name__ == "__main__":
    main()
