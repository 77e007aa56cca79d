"""Continues a text with GPT-2. This is plain PyTorch: start it with `refflow run`.

It needs transformers, and downloads 550 MB once: see docs/compat.md.
"""

from __future__ import annotations

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn how a framework works")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=60, help="how many to add")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 1 or options.temperature < 0:
        parser.error("--tokens must be at least 1, and --temperature at least 0")

    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    inputs = tokenizer(options.prompt or tokenizer.bos_token, return_tensors="pt")
    length, room = inputs.input_ids.shape[1], model.config.max_position_embeddings
    if length + options.tokens > room:
        parser.error(f"{length} tokens and {options.tokens} more exceed the model's {room}")

    torch.manual_seed(options.seed)
    sampling = {"temperature": options.temperature} if options.temperature else {}
    model.generate(
        **inputs,
        **sampling,
        do_sample=bool(sampling),
        max_new_tokens=options.tokens,
        pad_token_id=tokenizer.eos_token_id,
        streamer=TextStreamer(tokenizer, skip_special_tokens=True),
    )


if __name__ == "__main__":
    main()
