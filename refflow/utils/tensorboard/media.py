"""Encodes arrays as the images, animations and sounds that TensorBoard shows."""

from __future__ import annotations

import io
import math
import wave
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array


def to_array(x: Any) -> Array:
    if isinstance(x, Tensor):
        return (x.to(dtypes.float32) if not x.dtype.in_numpy else x).numpy(force=True)
    return np.asarray(x)


def to_pixels(images: Array) -> Array:
    """Keeps bytes as they are, and scales any other values from [0, 1] to [0, 255]."""
    if images.dtype == np.uint8:
        return images
    return (images.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)


def grid(images: Array, columns: int) -> Array:
    """Arranges images of shape (N, ..., H, W, C) in rows, and fills the last row with black."""
    rows = math.ceil(len(images) / columns)
    padding = np.zeros((rows * columns - len(images), *images.shape[1:]), images.dtype)
    cells = np.concatenate([images, padding]).reshape(rows, columns, *images.shape[1:])
    return np.concatenate([np.concatenate(list(row), axis=-2) for row in cells], axis=-3)


def as_image(tensor: Any, dataformats: str) -> Any:
    """Returns one Pillow image of an array whose dims are named by letters of "NHWC"."""
    from PIL import Image

    values, names = to_array(tensor), dataformats.upper()
    if len(names) != values.ndim or sorted(names) not in map(sorted, ("HW", "HWC", "NHWC")):
        raise ValueError(f"dataformats {dataformats!r} does not describe the shape {values.shape}")
    values = to_pixels(values).transpose([names.index(dim) for dim in "NHWC" if dim in names])
    values = grid(values, min(len(values), 8)) if "N" in names else np.atleast_3d(values)
    return Image.fromarray(values.repeat(3, -1) if values.shape[-1] == 1 else values)


def draw_boxes(image: Any, boxes: Any, labels: Sequence[str] | None) -> None:
    from PIL import ImageDraw

    canvas = ImageDraw.Draw(image)
    for index, (left, top, right, bottom) in enumerate(to_array(boxes).tolist()):
        canvas.rectangle((left, top, right, bottom), outline="red", width=2)
        if labels:
            canvas.text((left + 2, top + 2), labels[index], fill="red")


def encode(image: Any, format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def render_figure(figure: Any, close: bool) -> Array:
    """Returns the pixels of a Matplotlib figure, with shape (H, W, 3)."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.array(canvas.buffer_rgba())[..., :3]
    if close:
        pyplot.close(figure)
    return pixels


def encode_wave(samples: Array, sample_rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, sample_rate, 0, "NONE", ""))
        sound.writeframes((samples.clip(-1, 1) * np.iinfo(np.int16).max).astype("<i2").tobytes())
    return file.getvalue()
