"""Error bars for four trained networks: refine beside laplace-torch and a temperature. Finished runs are skipped."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples.benchmarks.measure import isolated
from examples.benchmarks.runs import make_benchmark_parser
from examples.benchmarks.trained_networks import PROBLEMS, Classifier, Problem, trained
from examples.metrics import class_scores
from examples.results_file import ResultsFile, grid, mean_table, save_table
from gpytorch_dekl import CategoricalLikelihood, refine

Predict = Callable[[Any], Tensor]
FULL_KRONECKER = "Laplace, all layers"


@torch.no_grad()
def on_all(predict: Predict, loader: DataLoader) -> tuple[Tensor, Tensor]:
    """Return the predictions and the labels."""
    predictions, labels = zip(*((predict(x), labels) for x, labels in loader), strict=True)
    return torch.cat(predictions), torch.cat(labels)


def as_trained(problem: Problem) -> Predict:
    return lambda x: problem.network(x).softmax(-1)


def temperature(problem: Problem) -> Predict:
    logits, labels = on_all(problem.network, problem.validation)
    best = min(torch.logspace(-1, 1, 201), key=lambda each: nn.functional.cross_entropy(logits / each, labels))
    return lambda x: (problem.network(x) / best).softmax(-1)


def laplace(problem: Problem, weights: str) -> Predict:
    """A Kronecker-factored Hessian, with the prior precision that does best on the validation rows."""
    from laplace import Laplace

    network, train, held_out = problem.network, problem.train, problem.validation
    if weights == "last_layer":  # The trunk need run only once.
        train, held_out = (DataLoader(TensorDataset(*on_all(network.trunk, each)), 256) for each in (train, held_out))
    head = Classifier(nn.Identity(), 1, 1)
    head.last = network.last
    posterior = Laplace(network if weights == "all" else head, "classification", weights, "kron")
    posterior.fit(train)

    def loss(precision: Tensor) -> Tensor:
        posterior.prior_precision = precision
        probabilities, labels = on_all(posterior, held_out)
        return nn.functional.nll_loss(probabilities.log(), labels)

    best = None
    for precision in torch.logspace(3, -2, 11):  # Downwards until it gets worse: each trial is slow.
        trial = loss(precision), precision
        if best is not None and trial[0] > best[0]:
            break
        best = trial
    posterior.prior_precision = best[1]
    return posterior if weights == "all" else lambda x: posterior(network.trunk(x))


def refined(problem: Problem, **options: Any) -> Predict:
    likelihood = CategoricalLikelihood(problem.network.last.out_features)
    options |= {"validation": problem.validation, "progress": False}
    model, likelihood = refine(problem.network, likelihood, problem.train, **options)
    return lambda x: likelihood(model(x)).probs


METHODS: dict[str, Callable[[Problem], Predict]] = {
    "As trained": as_trained,
    "Temperature": temperature,
    "Laplace, last layer": partial(laplace, weights="last_layer"),
    FULL_KRONECKER: partial(laplace, weights="all"),
    "`refine`, `keep_mean`": partial(refined, keep_mean=True),
    "`refine`": refined,
}


def prepare(name: str, method: str, seed: int, epochs: int | None, folder: Path) -> Callable[[], dict]:
    warnings.simplefilter("ignore")
    problem = trained(name, seed, epochs, folder)

    def run() -> dict:
        start = time.process_time()
        predict = METHODS[method](problem)
        fitted = time.process_time()
        probabilities, labels = on_all(predict, problem.test)
        predicting = (time.process_time() - fitted) * 1000 / len(labels)
        scores = class_scores(probabilities, labels, on_all(predict, problem.unseen)[0])
        return scores | {"seconds": fitted - start, "ms a row": predicting}

    return run


def report(runs: pd.DataFrame, folder: Path) -> None:
    formats = dict.fromkeys(["nll", "calibration error", "AUROC"], "{:.3f}") | {
        "seconds": "{:.1f}",
        "ms a row": "{:.2f}",
    }
    table = mean_table(runs, ["network", "method"], formats, METHODS)
    names = {"seconds": "Seconds to fit", "ms a row": "Milliseconds to predict a row"}
    save_table(table.rename(columns=names), folder / "networks.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=PROBLEMS, default=list(PROBLEMS), help="networks")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="methods")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], help="MiniLM takes only the first")
    parser.add_argument("--weights", type=Path, default=Path("build/networks"), help="folder of the trained networks")
    args = parser.parse_args(argv)

    def run(network: str, method: str, seed: int) -> dict:
        cost = isolated(prepare, network, method, seed, args.steps, args.weights)
        return cost.result | {"added MB": cost.megabytes}

    def can_run(network: str, method: str, seed: int) -> bool:
        # laplace-torch has no Kronecker factors of an LSTM, an embedding or a layer norm.
        has_no_factors = method == FULL_KRONECKER and network in ("LSTM", "MiniLM")
        return not has_no_factors and (network != "MiniLM" or seed == args.seeds[0])

    jobs = [job for job in grid(network=args.networks, seed=args.seeds, method=args.methods) if can_run(**job)]
    report(ResultsFile(args.output / "networks.csv").complete(jobs, run, steps=args.steps), args.output)


if __name__ == "__main__":
    main()
