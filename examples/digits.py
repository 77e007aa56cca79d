"""Trains a small convolutional network on scikit-learn's 1,797 handwritten digits.

Needs `pip install ".[examples]"`. With `import torch` in place of refflow it runs the same.
"""

from __future__ import annotations

import argparse

from sklearn.datasets import load_digits

import refflow as torch
from refflow import nn
from refflow.utils.data import DataLoader, TensorDataset, random_split


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, batches: DataLoader) -> float:
    model.eval()
    right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in batches)
    return right / len(batches.dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--save", metavar="FILE", help="where to write the trained weights")
    options = parser.parse_args()

    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    training, held_out = random_split(
        TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2]
    )
    batches = DataLoader(training, batch_size=32, shuffle=True)

    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, options.epochs * len(batches))
    for epoch in range(1, options.epochs + 1):
        model.train()
        total = 0.0
        for images, labels in batches:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item() * len(labels)
        score = accuracy(model, DataLoader(held_out, batch_size=256))
        print(f"epoch {epoch:2}  loss {total / len(training):.4f}  held-out accuracy {score:.1%}")
    if options.save:
        torch.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
