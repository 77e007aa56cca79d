"""Training a model to predict a text's next character: what `char_gpt` and `char_lstm` share."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import refflow as torch
from refflow import Tensor, nn

CONTEXT = 64  # characters that a model sees at once
BATCH = 32
PLAY = Path(__file__).parent / "data" / "as_you_like_it.txt"


def read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    if len(text) < 20 * CONTEXT:
        sys.exit(f"{path} has {len(text)} characters; training needs at least {20 * CONTEXT}")
    return text


def loss_on(model: nn.Module, codes: Tensor) -> Tensor:
    """The mean surprise, in nats, at each character of some passages picked at random."""
    passages = codes[torch.randint(len(codes) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
    scores = model(passages[:, :-1])
    return nn.functional.cross_entropy(scores.flatten(0, 1), passages[:, 1:].flatten())


@torch.no_grad()
def continuation(model: nn.Module, codes: Tensor, length: int) -> list[int]:
    for _ in range(length):
        odds = model(codes[None, -CONTEXT:])[0, -1].div(0.8).softmax(0)
        codes = torch.cat([codes, torch.multinomial(odds, 1)])
    return codes[-length:].tolist()


def main(make_model: Callable[[int], nn.Module], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", nargs="?", type=Path, default=PLAY)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()

    text = read(options.text)
    alphabet = sorted(set(text))
    number_of = {letter: number for number, letter in enumerate(alphabet)}
    codes = torch.tensor([number_of[letter] for letter in text])
    training, held_out = codes.tensor_split([len(codes) * 9 // 10])

    torch.manual_seed(0)
    model = make_model(len(alphabet))
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    start = time.perf_counter()
    for step in range(1, options.steps + 1):
        loss = loss_on(model.train(), training)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step in (1, options.steps) or step % 50 == 0:
            with torch.no_grad():
                unseen = loss_on(model.eval(), held_out)
            seconds = time.perf_counter() - start
            print(
                f"step {step:4}  loss {loss:.3f}  held out {unseen:.3f}  {seconds:.0f} s",
                flush=True,
            )
    print("".join(alphabet[code] for code in continuation(model.eval(), held_out[:CONTEXT], 300)))
