"""Labels a photo with a pretrained ResNet-50, on every backend that can run here.

Needs `pip install ".[examples]"`. The weights, 100 MB, are downloaded once from huggingface.co.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from photos import open_photo
from PIL import Image
from resnet import resnet50

import refflow
from refflow import Tensor, nn

MODEL = "microsoft/resnet-50"
BACKENDS = ("reference", "fast", "cuda")
SHORT_SIDE, CROP = 235, 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def as_batch(photo: Image.Image) -> Tensor:
    """The middle of the photo, at the size and in the units that the network was trained on."""
    width, height = (side * SHORT_SIDE // min(photo.size) for side in photo.size)
    left, top = round((width - CROP) / 2), round((height - CROP) / 2)
    resized = photo.resize((width, height), Image.Resampling.BICUBIC)
    pixels = refflow.tensor(np.asarray(resized)[top : top + CROP, left : left + CROP]) / 255
    normalised = (pixels - refflow.tensor(IMAGENET_MEAN)) / refflow.tensor(IMAGENET_STD)
    return normalised.permute(2, 0, 1).unsqueeze(0).contiguous()


def pretrained() -> tuple[nn.Module, dict[str, str]]:
    """The network and the names of its classes."""
    print(f"Fetching {MODEL} ...", flush=True)
    try:
        config, weights = (hf_hub_download(MODEL, f) for f in ("config.json", "model.safetensors"))
    except Exception as error:  # the hub's client raises many kinds, and each says why
        sys.exit(f"Cannot download {MODEL}: {type(error).__name__}: {error}")
    model = resnet50().eval()
    model.load_state_dict(refflow.serialization.load_safetensors(weights))
    return model, json.loads(Path(config).read_text(encoding="utf-8"))["id2label"]


@refflow.no_grad()
def timed(model: nn.Module, batch: Tensor) -> tuple[np.ndarray, float]:
    """The logits, and the seconds that they took once each layer had been planned."""
    model(batch)
    start = time.perf_counter()
    logits = model(batch)[0].numpy().copy()
    return logits, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="by default, a photo of a cat")
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=BACKENDS[1:],
        default=BACKENDS[1:],
        help="besides the reference",
    )
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "refflow is using its slow")  # the table says so itself
    batch = as_batch(open_photo(options.image))
    model, labels = pretrained()

    truth = None
    for backend in ("reference", *options.backends):
        try:
            scope = refflow.set_backend(backend)
        except RuntimeError as error:
            print(f"\n{backend}: not available, as {error}")
            continue
        with scope:
            logits, seconds = timed(model, batch)
            top = refflow.tensor(logits).softmax(0).topk(3)
        truth = logits if truth is None else truth
        distance = np.abs(logits - truth).max()
        print(
            f"\n{backend}: {seconds * 1000:.0f} ms, logits within {distance:.1e} of the reference"
        )
        for probability, index in zip(top.values.tolist(), top.indices.tolist(), strict=True):
            print(f"  {labels[str(index)].split(',')[0]} {probability:.3f}")


if __name__ == "__main__":
    main()
