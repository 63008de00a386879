"""Four ordinary classifiers, each with rows to train, validate and test on, and rows of classes that it never saw."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples.datasets import load_mnist
from examples.sentences import ENCODER, banking_questions

NUM_DIGITS, NUM_INTENTS, BATCH_SIZE = 7, 50, 32


class Problem(NamedTuple):
    """The loaders give ``(x, labels)``. The network's last layer is named ``last``."""

    network: nn.Module
    train: DataLoader
    validation: DataLoader
    test: DataLoader
    unseen: DataLoader
    epochs: int
    lr: float


class Classifier(nn.Module):
    def __init__(self, trunk: nn.Module, width: int, num_classes: int) -> None:
        super().__init__()
        self.trunk, self.last = trunk, nn.Linear(width, num_classes)

    def forward(self, x: Any) -> Tensor:
        return self.last(self.trunk(x))


class LastState(nn.Module):
    def __init__(self, in_features: int, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(in_features, width, batch_first=True)

    def forward(self, sequences: Tensor) -> Tensor:
        return self.lstm(sequences)[0][:, -1]


class MeanOfTokens(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)

    def forward(self, tokens: Any) -> Tensor:
        mask = tokens["attention_mask"]
        vectors = self.encoder(input_ids=tokens["input_ids"], attention_mask=mask).last_hidden_state
        return (vectors * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)


def digits(trunk: nn.Module, width: int, shape: tuple[int, ...]) -> Problem:
    images, labels = load_mnist()
    images = nn.functional.avg_pool2d(images, 2) if shape == (196,) else images
    x, labels = images.view(-1, *shape), torch.randperm(10)[labels]  # Each seed holds out other digits.
    is_seen = labels < NUM_DIGITS
    parts = [*zip(*(part[is_seen].split([2100, 350, 1050]) for part in (x, labels)), strict=True)]
    parts.append((x[~is_seen][:500], labels[~is_seen][:500]))
    loaders = (DataLoader(TensorDataset(*part), BATCH_SIZE, shuffle=part is parts[0]) for part in parts)
    return Problem(Classifier(trunk, width, NUM_DIGITS), *loaders, epochs=20, lr=2e-3)


def mlp(_: int) -> Problem:
    return digits(nn.Sequential(nn.Linear(196, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU()), 100, (196,))


def cnn(_: int) -> Problem:
    layers = nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 5, stride=2), nn.ReLU(), nn.Flatten()
    return digits(nn.Sequential(*layers, nn.Linear(512, 64), nn.ReLU()), 64, (1, 28, 28))


def lstm(_: int) -> Problem:
    return digits(LastState(28, 64), 64, (28, 28))


def minilm(seed: int) -> Problem:
    from transformers import AutoTokenizer

    tokenizer, questions = AutoTokenizer.from_pretrained(ENCODER), banking_questions(2400, NUM_INTENTS, seed)

    def loader(texts: list[str], labels: Tensor, *, shuffle: bool = False) -> DataLoader:
        by_length = torch.tensor([len(text) for text in texts]).argsort().split(BATCH_SIZE)  # Little is padding.
        batches = [
            (tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt"), labels[rows])
            for rows in by_length
        ]
        return DataLoader(batches, batch_size=None, shuffle=shuffle, collate_fn=tuple)

    return Problem(
        Classifier(MeanOfTokens(), 384, NUM_INTENTS),
        loader(questions.train[:2000], questions.train_labels[:2000], shuffle=True),
        loader(questions.train[2000:], questions.train_labels[2000:]),
        loader(questions.test[:1500], questions.test_labels[:1500]),
        loader(questions.unseen[:750], torch.zeros(750)),
        epochs=3,
        lr=2e-4,
    )


PROBLEMS: dict[str, Callable[[int], Problem]] = {"MLP": mlp, "CNN": cnn, "LSTM": lstm, "MiniLM": minilm}


def trained(name: str, seed: int, epochs: int | None, folder: Path) -> Problem:
    """Return a problem whose network Adam has trained. The weights are kept in the folder, for the next method."""
    torch.manual_seed(seed)
    problem, path = PROBLEMS[name](seed), folder / f"{name}_{seed}_{epochs or 0}.pt"
    network, epochs = problem.network, epochs or problem.epochs
    if not path.exists():
        groups = [{"params": network.trunk.parameters()}, {"params": network.last.parameters()}]
        optimizer = torch.optim.Adam(groups, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [problem.lr, 5e-3], epochs * len(problem.train))
        network.train()
        for x, labels in (batch for _ in range(epochs) for batch in problem.train):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), labels).backward()
            optimizer.step()
            schedule.step()
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), path)
    network.load_state_dict(torch.load(path))
    network.zero_grad()
    network.eval()
    return problem
