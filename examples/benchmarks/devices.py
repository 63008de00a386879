"""Refine the same trained networks on one thread of the CPU and on a GPU. Finished runs are skipped."""

from pathlib import Path

import pandas as pd
import torch

from examples.benchmarks.measure import seconds
from examples.benchmarks.runs import make_benchmark_parser
from examples.benchmarks.trained_networks import Problem, trained
from examples.results_file import ResultsFile, grid, mean_table, save_table
from gpytorch_dekl import CategoricalLikelihood, evaluate, refine


def refine_and_score(problem: Problem) -> dict:
    """The loaders stay on the CPU, wherever the network is."""
    likelihood, found = CategoricalLikelihood(problem.network.last.out_features), []
    options = {"validation": problem.validation, "progress": False}
    elapsed = seconds(lambda: found.extend(refine(problem.network, likelihood, problem.train, **options)))
    scores = evaluate(*found, problem.test)
    return {"accuracy": scores.accuracy, "nll": scores.nll, "seconds": elapsed}


def report(runs: pd.DataFrame, folder: Path) -> None:
    formats = {"accuracy": "{:.1%}", "nll": "{:.3f}", "seconds": "{:.1f}"}
    save_table(mean_table(runs, ["network", "processor"], formats), folder / "devices.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--networks", nargs="+", default=["MLP", "CNN", "LSTM"], help="networks")
    parser.add_argument("--weights", type=Path, default=Path("build/networks"), help="folder of the trained networks")
    args = parser.parse_args(argv)

    def run(network: str, device: str, seed: int) -> dict:
        problem = trained(network, seed, args.steps, args.weights)
        problem.network.to(device)
        refine_and_score(problem)  # Warms up. A GPU loads each of its kernels in the first call.
        processor = torch.cuda.get_device_name() if device == "cuda" else "CPU, one thread"
        return {"processor": processor} | refine_and_score(problem)

    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    jobs = grid(network=args.networks, device=devices, seed=[0])
    report(ResultsFile(args.output / "devices.csv").complete(jobs, run, steps=args.steps), args.output)


if __name__ == "__main__":
    main()
