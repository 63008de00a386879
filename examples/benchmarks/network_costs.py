"""The time and memory of refining and of a refined prediction. The networks are untrained, which changes no cost."""

import time
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from torch import nn

from examples.benchmarks.measure import interleaved_medians, isolated, seconds
from examples.benchmarks.trained_networks import Classifier, LastState, minilm
from examples.results_file import ResultsFile, make_parser, save_table
from gpytorch_dekl import DEKL, CategoricalLikelihood, refine


def mlp(num_outputs: int = 1, width: int = 316) -> nn.Module:
    return nn.Sequential(
        nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, num_outputs)
    )


@torch.no_grad()
def passes(network: nn.Module, model: DEKL, batches: list) -> float:
    """Return the time of the latent means and variances, over that of the network's forward pass."""
    calls = (lambda: [network(x) for x in batches], lambda: [model(x).variance for x in batches])
    plain, refined = interleaved_medians(seconds, calls, rounds=5)
    return refined / plain


def of_prediction(kind: str, shrink: int) -> Callable[[], str]:
    network, shape = (mlp(), (8,)) if kind == "MLP" else (Classifier(LastState(8, 64), 64, 1), (20, 8))
    x = torch.randn(2000 // shrink, *shape)
    model, _ = refine(
        network, GaussianLikelihood(), (x, x.flatten(1)[:, -1]), validation=(-x[:50], -x.flatten(1)[:50, -1])
    )
    return lambda: f"{passes(network, model, [x]):.1f} forward passes"


def of_minilm(_: int) -> Callable[[], str]:
    problem = minilm(0)
    network = problem.network.eval()

    @torch.no_grad()
    def run() -> str:
        start = time.process_time()
        model, _ = refine(network, CategoricalLikelihood(50), problem.train, validation=problem.validation)
        refining = time.process_time() - start
        epoch = seconds(lambda: [network(x) for loader in (problem.train, problem.validation) for x, _ in loader])
        predicting = passes(network, model, [x for x, _ in problem.test][::8])
        return f"{refining / epoch:.1f} epochs of inference; {predicting:.2f} forward passes"

    return run


def of_many(num_rows: int, num_outputs: int, shrink: int) -> Callable[[], None]:
    x, likelihood = torch.randn(num_rows // shrink, 8), MultitaskGaussianLikelihood(num_outputs)
    likelihood = likelihood if num_outputs > 1 else GaussianLikelihood()
    model, likelihood = refine(mlp(num_outputs), likelihood, (x[:300], torch.randn(len(x[:300]), num_outputs)))

    @torch.no_grad()
    def run() -> None:
        likelihood(model(x)).variance  # noqa: B018

    return run


def of_images(shrink: int) -> Callable[[], None]:
    stages = [
        layer
        for widths in ((3, 16), (16, 32), (32, 32))
        for layer in (nn.Conv2d(*widths, 3), nn.ReLU(), nn.MaxPool2d(2))
    ]
    network, x = nn.Sequential(*stages, nn.Flatten(), nn.Linear(3200, 10)), torch.randn(1100 // shrink, 3, 96, 96)
    return lambda: refine(network, CategoricalLikelihood(10), (x, torch.arange(len(x)) % 10)) and None


def of_head(shrink: int) -> Callable[[], None]:
    width, num_classes = 2048 // shrink, 1000 // shrink
    labels = torch.arange(3 * num_classes) % num_classes
    x = torch.randn(num_classes, width)[labels] + 3 * torch.randn(len(labels), width)
    head = partial(DEKL, nn.Identity(), num_features=width, num_outputs=num_classes)
    return lambda: refine(head(), CategoricalLikelihood(num_classes), (x, labels)) and None


def of_rows(shrink: int) -> Callable[[], None]:
    x = torch.randn(1_000_000 // shrink**2, 8)
    y = x[:, 0].sin() + x[:, 1] * x[:, 2] + 0.3 * torch.randn(len(x))
    network, end = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)), len(x) * 9 // 10
    return lambda: refine(network, GaussianLikelihood(), (x[:end], y[:end]), validation=(x[end:], y[end:])) and None


# Each work's function of the factor by which it shrinks, and how its cost is told.
WORKS = {
    "Predicting with an MLP of 100,000 weights": (partial(of_prediction, "MLP"), "{0.result}"),
    "Predicting with an LSTM of 64 units, on 20 steps": (partial(of_prediction, "LSTM"), "{0.result}"),
    "MiniLM: refining on 2,400 questions; predicting": (of_minilm, "{0.result}"),
    "Means and variances at 100,000 rows": (partial(of_many, 100_000, 1), "{0.megabytes:.0f} MB more"),
    "The same of 100 outputs, at 10,000 rows": (partial(of_many, 10_000, 100), "{0.megabytes:.0f} MB more"),
    "Refining a small CNN on 1,100 images of 3×96×96": (
        of_images,
        "{0.seconds:.0f} s, {0.peak_megabytes:.0f} MB in all",
    ),
    "Refining an MLP of 64 units on a million rows of 8 columns": (of_rows, "{0.seconds:.0f} s"),
    "A head of 2,048 features and 1,000 classes, on 3,000 rows": (
        of_head,
        "{0.seconds:.0f} s, {0.peak_megabytes:.0f} MB in all",
    ),
}


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--only", nargs="+", default=[""], help="run only what has one of these texts in its name")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    args = parser.parse_args(argv)
    results = ResultsFile(args.output / "network_costs.csv")
    for work, (prepare, form) in WORKS.items():
        if any(text in work for text in args.only) and not results.find(work=work):
            results.append([{"work": work, "cost": form.format(isolated(prepare, args.shrink))}])
    save_table(pd.DataFrame(results.find()), args.output / "network_costs.md")


if __name__ == "__main__":
    main()
