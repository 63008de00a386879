"""Error bars for four trained networks: refine beside laplace-torch and a temperature. Finished runs are skipped."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples.benchmarks.measure import isolated
from examples.benchmarks.runs import make_benchmark_parser
from examples.benchmarks.trained_networks import PROBLEMS, Classifier, Problem, trained
from examples.results_file import ResultsFile, save_table
from gpytorch_dekl import CategoricalLikelihood, Scores, refine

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
        seen, novel = (
            torch.distributions.Categorical(each) for each in (probabilities, on_all(predict, problem.unseen)[0])
        )
        is_novel = [False] * len(labels) + [True] * len(novel.probs)
        scores = Scores.of(seen, labels)
        return {
            "nll": scores.nll,
            "calibration error": scores.calibration_error,
            "AUROC": roc_auc_score(is_novel, torch.cat([seen.entropy(), novel.entropy()])),
            "seconds": fitted - start,
            "ms a row": predicting,
        }

    return run


def report(runs: pd.DataFrame, folder: Path) -> None:
    formats = {"nll": 3, "calibration error": 3, "AUROC": 3, "seconds": 1, "ms a row": 2}
    means = runs.groupby(["network", "method"], sort=False)[list(formats)].mean()
    table = pd.DataFrame({name: means[name].map(f"{{:.{digits}f}}".format) for name, digits in formats.items()})
    is_best = means["nll"] == means["nll"].groupby("network").transform("min")
    table["nll"] = table["nll"].where(~is_best, "**" + table["nll"] + "**")
    save_table(table.reset_index(), folder / "networks.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=PROBLEMS, default=list(PROBLEMS), help="networks")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="methods")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], help="MiniLM takes only the first")
    parser.add_argument("--weights", type=Path, default=Path("build/networks"), help="folder of the trained networks")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    results, settings = ResultsFile(args.output / "networks.csv"), {"steps": args.steps or 0}
    for name, seed, method in product(args.networks, args.seeds, args.methods):
        # laplace-torch has no Kronecker factors of an LSTM, an embedding or a layer norm.
        is_left_out = (method == FULL_KRONECKER and name in ("LSTM", "MiniLM")) or (
            name == "MiniLM" and seed != args.seeds[0]
        )
        key = {"network": name, "method": method, "seed": seed}
        if not is_left_out and not results.find(settings, **key):
            cost = isolated(prepare, name, method, seed, args.steps, args.weights)
            results.append([key | settings | cost.result | {"added MB": cost.megabytes}])
    report(pd.DataFrame(results.find()), args.output)


if __name__ == "__main__":
    main()
