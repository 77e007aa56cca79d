"""Teaches a small BERT to tell praise from blame. Plain PyTorch: start it with `refflow run`.

The sentences come from a template. It is tested on nouns and adjectives that it was not trained
on, so what it gets right it owes to its pretraining. It needs transformers, and downloads 90 MB.
"""

from __future__ import annotations

import argparse
import sys

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

# Nouns, then adjectives of blame, then adjectives of praise.
TRAINING = (
    "film meal hotel book concert phone",
    "awful boring broken terrible poor disappointing ugly useless",
    "great lovely excellent wonderful pleasant superb charming perfect",
)
TEST = "play coffee journey garden", "dreadful bad horrible dull", "good brilliant delightful fine"


def sentences(nouns: str, *adjectives: str) -> list[tuple[str, int]]:
    return [
        (f"The {noun} was {adjective}.", label)
        for label, words in enumerate(adjectives)
        for adjective in words.split()
        for noun in nouns.split()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=3, help="of six steps each")
    parser.add_argument("--output", help="a folder to save the model in")
    options = parser.parse_args()

    torch.manual_seed(0)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")

    def batch(pairs: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*pairs, strict=True)
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(labels)}

    @torch.no_grad()
    def accuracy() -> float:
        test = batch(sentences(*TEST))
        return (model.eval()(**test).logits.argmax(1) == test["labels"]).float().mean().item()

    loader = DataLoader(sentences(*TRAINING), batch_size=16, shuffle=True, collate_fn=batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    print(f"before: test accuracy {accuracy():.0%}")
    for epoch in range(1, options.epochs + 1):
        model.train()
        for inputs in loader:
            optimizer.zero_grad()
            loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.2f}, test accuracy {accuracy():.0%}")
    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
