"""Finds objects with DETR, and draws their boxes. Plain PyTorch: start it with `refflow run`.

It needs transformers, timm and torchvision, and downloads 170 MB once: see docs/compat.md.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from photos import open_photo
from PIL import Image, ImageDraw, ImageFont
from transformers import pipeline

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#8c6d00"


def draw(photo: Image.Image, objects: list[dict[str, Any]]) -> None:
    """Objects of one kind share a colour."""
    canvas, line = ImageDraw.Draw(photo), max(2, max(photo.size) // 250)
    font = ImageFont.load_default(7 * line)
    kinds = sorted({each["label"] for each in objects})
    for each in objects:
        colour = COLOURS[kinds.index(each["label"]) % len(COLOURS)]
        box = [each["box"][side] for side in ("xmin", "ymin", "xmax", "ymax")]
        canvas.rectangle(box, outline=colour, width=line)
        corner = max(box[0], 0) + line, max(box[1], 0)
        caption = f"{each['label']} {each['score']:.0%}"
        left, top, right, bottom = canvas.textbbox(corner, caption, font)
        canvas.rectangle((left - line, top - line, right + line, bottom + line), fill=colour)
        canvas.text(corner, caption, "white", font)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="by default, a cup of coffee")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a hub name or a folder")
    parser.add_argument("--threshold", type=float, default=0.9, help="the least score to show")
    parser.add_argument("--output", type=Path, default=Path("detected.png"))
    options = parser.parse_args()

    photo = open_photo(options.image, "coffee")
    try:
        detect = pipeline("object-detection", options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    objects = detect(photo, threshold=options.threshold)
    for each in objects:
        print(f"{each['label']} {each['score']:.2f} at {tuple(each['box'].values())}")
    draw(photo, objects)
    try:
        photo.save(options.output)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {options.output}: {error}")
    print(f"Drew {len(objects)} boxes in {options.output}")


if __name__ == "__main__":
    main()
