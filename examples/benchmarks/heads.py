"""refine on sentence embeddings and on convolutional networks. Finished runs are skipped."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from gpytorch.mlls import VariationalELBO
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from torch import Tensor, nn

from examples.benchmarks.runs import make_benchmark_parser
from examples.datasets import load_mnist
from examples.metrics import CLASS_FORMATS, class_scores
from examples.results_file import ResultsFile, grid, mean_table, save_table
from examples.sentences import banking_questions, embed
from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    DeepEnsemble,
    Ensemble,
    EnsembleLogLikelihood,
    fit,
    refine,
)

Predict = Callable[[Tensor], Tensor]
NUM_SEEN_DIGITS = 7


def run_method(method: str, train: Callable[[], Predict], x: Tensor, labels: Tensor, unseen: Tensor) -> dict:
    """Time the training, and score its probabilities."""
    start = time.process_time()
    predict = train()
    seconds = time.process_time() - start
    with torch.no_grad():
        return {"method": method, **class_scores(predict(x), labels, predict(unseen)), "seconds": seconds}


def probabilities(model: DEKL, likelihood: CategoricalLikelihood) -> Predict:
    return lambda x: likelihood(model(x)).probs


def logistic_regression(x: Tensor, labels: Tensor) -> Predict:
    grid, held_out = {"C": [3, 10, 30, 100, 300, 1000]}, ShuffleSplit(1, test_size=0.2, random_state=0)
    search = GridSearchCV(LogisticRegression(max_iter=1000), grid, scoring="neg_log_loss", cv=held_out)
    search.fit(x.numpy(), labels.numpy())
    return lambda rows: torch.from_numpy(search.predict_proba(rows.numpy()))


def vbll_head(x: Tensor, labels: Tensor, steps: int | None) -> Predict:
    """Train with the prior scale that does best on the last fifth of the rows."""
    import vbll

    scale, end = x.size(-1) ** 0.5, round(0.8 * len(x))  # It expects features of about 1.

    def train(prior_scale: float, num_rows: int) -> Predict:
        options = {"parameterization": "diagonal", "prior_scale": prior_scale}
        head = vbll.DiscClassification(x.size(-1), len(labels.unique()), 1 / num_rows, **options)
        optimizer = torch.optim.Adam(head.parameters(), lr=0.02)
        for rows in torch.randint(num_rows, (steps or 500, 128)):
            optimizer.zero_grad()
            head(scale * x[rows]).train_loss_fn(labels[rows]).backward()
            optimizer.step()
        return lambda rows: torch.cat([head(scale * part).predictive.probs for part in rows.split(128)])

    def held_out_loss(prior_scale: float) -> float:
        return nn.functional.nll_loss(train(prior_scale, end)(x[end:]).log(), labels[end:]).item()

    return train(min((3.0, 30.0, 300.0), key=held_out_loss), len(x))


def intents(seed: int, steps: int | None) -> Iterator[dict]:
    questions = banking_questions(seed=seed)
    x, test, unseen = map(embed, (questions.train, questions.test, questions.unseen))
    labels, num_classes = questions.train_labels, len(questions.intents)
    head = DEKL(nn.Identity(), num_features=x.size(-1), num_outputs=num_classes)
    methods = {
        "Refined head": lambda: probabilities(*refine(head, CategoricalLikelihood(num_classes), (x, labels))),
        "Logistic regression": partial(logistic_regression, x, labels),
        "vbll": partial(vbll_head, x, labels, steps),
    }
    for method, train in methods.items():
        yield run_method(method, train, test, questions.test_labels, unseen)


def cnns(count: int) -> Ensemble:
    """Return the learners of the notebook on images."""

    def cnn() -> nn.Module:
        convolutions = [nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 5, stride=2), nn.ReLU()]
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.3), nn.Linear(256, NUM_SEEN_DIGITS))

    return Ensemble([cnn() for _ in range(count)], features_per_learner=NUM_SEEN_DIGITS, input_shape=(1, 28, 28))


def digits(seed: int, steps: int | None) -> Iterator[dict]:
    images, labels = load_mnist()
    x, labels = images.flatten(1), torch.randperm(10)[labels]  # Each seed holds out other digits.
    is_seen = labels < NUM_SEEN_DIGITS
    rows, validation, test = zip(*(part[is_seen].split([2100, 350, 1050]) for part in (x, labels)), strict=True)
    options = {"validation": validation, "epochs": steps or 40, "patience": 6, "lr": 3e-3, "progress": False}
    model, likelihood = DEKL(cnns(5), num_outputs=NUM_SEEN_DIGITS), CategoricalLikelihood(NUM_SEEN_DIGITS)

    def plain() -> Predict:
        fit(VariationalELBO(likelihood, model, num_data=len(rows[1])), rows, **options)
        return probabilities(model, likelihood)

    def deep_ensemble() -> Predict:
        ensemble = DeepEnsemble(cnns(5))
        fit(EnsembleLogLikelihood(likelihood, ensemble), rows, **options)
        return lambda x: ensemble.predict(x, likelihood).probs

    methods = {
        "DEKL": plain,
        "Then refined": lambda: probabilities(*refine(model, likelihood, rows, validation=validation)),
        "Deep ensemble": deep_ensemble,
    }
    for method, train in methods.items():
        yield run_method(method, train, *test, x[~is_seen])


# Each study's function, and its number of seeds.
STUDIES = {"Banking77": (intents, 2), "MNIST": (digits, 3)}


def report(runs: pd.DataFrame, folder: Path) -> None:
    formats = CLASS_FORMATS | {"AUROC": "{:.3f}", "seconds": "{:.1f}"}
    save_table(mean_table(runs, ["data", "method"], formats), folder / "heads.md")


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES), help="studies")
    parser.add_argument("--seeds", type=int, default=3, help="use at most this many seeds")
    args = parser.parse_args(argv)

    def run(data: str, seed: int) -> Iterator[dict]:
        return STUDIES[data][0](seed, args.steps)

    jobs = [job for job in grid(data=args.studies, seed=range(args.seeds)) if job["seed"] < STUDIES[job["data"]][1]]
    report(ResultsFile(args.output / "heads.csv").complete(jobs, run, steps=args.steps), args.output)


if __name__ == "__main__":
    main()
