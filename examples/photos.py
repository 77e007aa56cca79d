"""Opens the photo that an example looks at."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def open_photo(path: Path | None, sample: str = "chelsea") -> Image.Image:
    """Without a path, one of scikit-image's samples, which are CC0.

    "chelsea" is a cat, by Stefan van der Walt, and "coffee" a cup, by Rachel Michetti.
    """
    if path is None:
        from skimage import data

        return Image.fromarray(getattr(data, sample)())
    try:
        with Image.open(path) as photo:
            upright = ImageOps.exif_transpose(photo)
    except (OSError, Image.DecompressionBombError) as error:
        sys.exit(f"Cannot read the image {path}: {error}")
    if upright.mode.startswith("I;16"):  # `convert` would clip 16 bits rather than scale them
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright.convert("RGB")
