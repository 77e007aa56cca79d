"""Trains an LSTM on the characters of a play, or of your own text, and lets it write."""

from __future__ import annotations

from characters import main

from refflow import Tensor, nn


class Lstm(nn.Module):
    def __init__(self, letters: int) -> None:
        super().__init__()
        self.letters = nn.Embedding(letters, 32)
        self.memory = nn.LSTM(32, 192, batch_first=True)
        self.scores = nn.Linear(192, letters)

    def forward(self, codes: Tensor) -> Tensor:
        states, _ = self.memory(self.letters(codes))
        return self.scores(states)


if __name__ == "__main__":
    main(Lstm, __doc__)
