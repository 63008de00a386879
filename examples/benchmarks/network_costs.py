"""The time and memory of refining and of a refined prediction. The networks are untrained, which changes no cost."""

import cProfile
import pstats
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from torch import nn

from examples.benchmarks.measure import interleaved_medians, isolated, seconds
from examples.benchmarks.trained_networks import Classifier, LastState, minilm
from examples.results_file import ResultsFile, grid, make_parser, save_table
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


def of_prediction(kind: str, shrink: int) -> Callable[[], dict]:
    network, shape = (mlp(), (8,)) if kind == "MLP" else (Classifier(LastState(8, 64), 64, 1), (20, 8))
    x = torch.randn(2000 // shrink, *shape)
    model, _ = refine(
        network, GaussianLikelihood(), (x, x.flatten(1)[:, -1]), validation=(-x[:50], -x.flatten(1)[:50, -1])
    )
    return lambda: {"predicting": passes(network, model, [x])}


def of_minilm(_: int) -> Callable[[], dict]:
    problem = minilm(0)
    network = problem.network.eval()

    @torch.no_grad()
    def run() -> dict:
        start = time.process_time()
        model, _ = refine(network, CategoricalLikelihood(50), problem.train, validation=problem.validation)
        refining = time.process_time() - start
        epoch = seconds(lambda: [network(x) for loader in (problem.train, problem.validation) for x, _ in loader])
        predicting = passes(network, model, [x for x, _ in problem.test][::8])
        return {"refining": refining / epoch, "predicting": predicting}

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


def of_checks(shrink: int) -> Callable[[], dict]:
    """A ResNet-18 on few and small images, where the checks weigh most."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=7)
    network, x = ResNetForImageClassification(config), torch.randn(500 // shrink, 3, 32, 32)

    def run() -> dict:
        with cProfile.Profile() as profile:
            refine(network, CategoricalLikelihood(7), (x, torch.arange(len(x)) % 7), keep_mean=True)
        times = {name: each.cumtime for name, each in pstats.Stats(profile).get_stats_profile().func_profiles.items()}
        return {"checks": 100 * sum(times[name] for name in CHECKS) / times["refine"]}

    return run


CHECKS = ("check_function", "verify_layers", "used_without_a_call", "check_tangent", "check_link")
# What each measure is in the table.
MEASURES = {
    "predicting": "Forward passes that a prediction costs",
    "refining": "Passes over the data that `refine` costs",
    "checks": "Percent of the time in the checks",
    "seconds": "Seconds",
    "megabytes": "MB added",
    "peak_megabytes": "Peak MB of the process",
}
# Each work's function of the factor by which it shrinks, and the parts of its cost that are told.
WORKS = {
    "An MLP of 100,000 weights": (partial(of_prediction, "MLP"), []),
    "An LSTM of 64 units, on 20 steps": (partial(of_prediction, "LSTM"), []),
    "MiniLM, on 2,400 questions": (of_minilm, []),
    "Refining a ResNet-18 on 500 images of 3×32×32": (of_checks, []),
    "Means and variances at 100,000 rows": (partial(of_many, 100_000, 1), ["megabytes"]),
    "Means and variances of 100 outputs at 10,000 rows": (partial(of_many, 10_000, 100), ["megabytes"]),
    "Refining a small CNN on 1,100 images of 3×96×96": (of_images, ["seconds", "peak_megabytes"]),
    "Refining an MLP of 64 units on a million rows of 8 columns": (of_rows, ["seconds"]),
    "Refining a head of 2,048 features and 1,000 classes on 3,000 rows": (of_head, ["seconds", "peak_megabytes"]),
}


def report(runs: pd.DataFrame, folder: Path) -> None:
    values = [f"{value:,.0f}" if value > 20 else f"{value:.1f}" for value in runs["value"]]
    save_table(runs.assign(measure=runs["measure"].map(MEASURES), value=values), folder / "network_costs.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks", device=False)
    parser.add_argument("--only", nargs="+", default=[""], help="run only what has one of these texts in its name")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    args = parser.parse_args(argv)

    def run(work: str) -> list[dict]:
        prepare, parts = WORKS[work]
        cost = isolated(prepare, args.shrink)
        found = cost.result or {part: getattr(cost, part) for part in parts}
        return [{"measure": measure, "value": value} for measure, value in found.items()]

    jobs = grid(work=[work for work in WORKS if any(text in work for text in args.only)])
    report(ResultsFile(args.output / "network_costs.csv").complete(jobs, run), args.output)


if __name__ == "__main__":
    main()
