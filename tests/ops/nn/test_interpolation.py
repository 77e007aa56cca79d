"""Images of bytes, as the image processors of pretrained models resize them."""

import numpy as np
import pytest
from twins import as_in_torch

WAYS = [
    *({"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic", "lanczos")),
    *({"mode": mode, "align_corners": True} for mode in ("bilinear", "bicubic")),
    *({"mode": mode} for mode in ("bilinear", "bicubic")),
]


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize(
    "target", [{"size": (7, 61)}, {"size": (40, 1)}, {"scale_factor": (1.01, 0.3)}], ids=str
)
@as_in_torch
def test_resized_bytes_are_pytorchs_to_the_last_bit(f, target, way):
    image = np.random.default_rng(0).integers(0, 256, (2, 3, 23, 37), np.uint8)
    return f.nn.functional.interpolate(f.tensor(image), **target, **way)
