"""refine on sentence embeddings, molecular fingerprints and convolutional networks. Finished runs are skipped."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from torch import Tensor, nn

from examples.benchmarks.runs import make_benchmark_parser
from examples.datasets import load_mnist
from examples.metrics import class_columns, in_own_units, regression_scores
from examples.results_file import ResultsFile, save_table
from examples.sentences import banking_questions, embed
from examples.tables import load_table
from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    DeepEnsemble,
    Ensemble,
    EnsembleLogLikelihood,
    Scores,
    evaluate,
    fit,
    refine,
)

Predict = Callable[[Tensor], Tensor]
NUM_SEEN_DIGITS = 7


def class_scores(method: str, train: Callable[[], Predict], x: Tensor, labels: Tensor, unseen: Tensor) -> dict:
    """Time the training, and score its probabilities. Unseen classes are detected by their entropy."""
    start = time.process_time()
    predict = train()
    seconds = time.process_time() - start
    with torch.no_grad():
        seen, novel = (torch.distributions.Categorical(probs=predict(rows)) for rows in (x, unseen))
    is_novel = [False] * len(x) + [True] * len(unseen)
    return {
        "method": method,
        **class_columns(Scores.of(seen, labels)),
        "AUROC for unseen classes": roc_auc_score(is_novel, torch.cat([seen.entropy(), novel.entropy()])),
        "seconds": seconds,
    }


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
        yield class_scores(method, train, test, questions.test_labels, unseen)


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
        yield class_scores(method, train, *test, x[~is_seen])


def fingerprints(smiles: pd.Series) -> Tensor:
    """Return Morgan fingerprints of radius 2, in 1,024 bits."""
    from rdkit import Chem
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

    generator = GetMorganGenerator(radius=2, fpSize=1024)
    return torch.tensor(
        np.stack([generator.GetFingerprintAsNumPy(Chem.MolFromSmiles(text)) for text in smiles])
    ).float()


class Tanimoto(kernels.Kernel):
    """The bits that two fingerprints share, over the bits that either has."""

    def __init__(self) -> None:
        """scikit-learn reads a kernel's parameters from this signature."""

    def __call__(self, X: np.ndarray, Y: np.ndarray | None = None, eval_gradient: bool = False) -> object:
        Y = X if Y is None else Y
        shared = X @ Y.T
        kernel = shared / (X.sum(1)[:, None] + Y.sum(1) - shared)
        return (kernel, np.empty((*kernel.shape, 0))) if eval_gradient else kernel

    def diag(self, X: np.ndarray) -> np.ndarray:
        return np.ones(len(X))

    def is_stationary(self) -> bool:
        return False


def molecules(name: str, seed: int, steps: int | None) -> Iterator[dict]:
    table, target = load_table(name)
    x, y = fingerprints(table["smiles"]), torch.tensor(target.to_numpy()).float()
    train, test = torch.randperm(len(y)).tensor_split([round(0.8 * len(y))])
    head = DEKL(nn.Identity(), num_features=x.size(-1))
    model, likelihood = refine(head, GaussianLikelihood(), (x[train], y[train]))
    yield {"method": "Refined head", **in_own_units(evaluate(model, likelihood, (x[test], y[test])))}
    tanimoto = GaussianProcessRegressor(1.0 * Tanimoto() + kernels.WhiteKernel(0.1), normalize_y=True)
    for method, peer in {"`BayesianRidge`": BayesianRidge(), "Tanimoto GP": tanimoto}.items():
        peer.fit(x[train].double().numpy(), y[train].double().numpy())
        mean, stddev = map(torch.from_numpy, peer.predict(x[test].double().numpy(), return_std=True))
        yield {"method": method, **regression_scores(mean, stddev.square(), y[test])}


# Each study's table, its function, and its number of seeds.
STUDIES = {
    "Banking77": ("classes", intents, 2),
    "MNIST": ("classes", digits, 3),
    "ESOL": ("molecules", partial(molecules, "esol"), 5),
    "FreeSolv": ("molecules", partial(molecules, "freesolv"), 5),
}


def main(argv: list[str] | None = None) -> None:
    parser = make_benchmark_parser(__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES), help="studies")
    parser.add_argument("--seeds", type=int, default=5, help="use at most this many seeds")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    settings = {"steps": args.steps or 0}
    for study in args.studies:
        table, run, num_seeds = STUDIES[study]
        results = ResultsFile(args.output / f"heads_{table}.csv")
        for seed in range(min(num_seeds, args.seeds)):
            if not results.find(settings, data=study, seed=seed):
                torch.manual_seed(seed)
                results.append([{"data": study, "seed": seed, **settings, **row} for row in run(seed, args.steps)])
        runs = pd.DataFrame(results.find()).drop(columns=["seed", *settings])
        means = runs.groupby(["data", "method"], sort=False).mean().map("{:#.3g}".format)
        save_table(means.reset_index(), args.output / f"heads_{table}.md")


if __name__ == "__main__":
    main()
