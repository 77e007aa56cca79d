"""The ops behind `torchvision.io`, which read and write images with Pillow."""

from __future__ import annotations

import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import refflow
from refflow.compat import absent
from refflow.compat.supplied.operators import Kernel
from refflow.core.tensor import Tensor
from refflow.serialization.destination import writing

_MODES = None, "L", "LA", "RGB", "RGBA"  # Pillow's name for each value of `ImageReadMode`.


def _from_bytes(content: bytes) -> Tensor:
    return refflow.from_numpy(np.frombuffer(content, np.uint8).copy())


def _to_bytes(data: Tensor) -> bytes:
    if data.dtype is not refflow.uint8 or data.ndim != 1:
        raise RuntimeError(f"expected a 1-d uint8 tensor, not a {data.ndim}-d {data.dtype} tensor")
    return data.numpy().tobytes()


def _read_file(filename: str) -> Tensor:
    try:
        return _from_bytes(Path(filename).read_bytes())
    except OSError as error:
        raise RuntimeError(str(error)) from error


def _write_file(filename: str, data: Tensor) -> None:
    with writing(filename) as file:
        file.write(_to_bytes(data))


def _decode(formats: str, data: Tensor, mode: int = 0, orient: bool = False) -> Tensor:
    """Returns an image as (channels, height, width), and an animated GIF as a stack of those."""
    from PIL import Image, ImageOps, ImageSequence

    try:
        image: Any = Image.open(io.BytesIO(_to_bytes(data)), formats=formats.split())
        if image.format == "GIF":
            frames = [_pixels(each.convert("RGB")) for each in ImageSequence.Iterator(image)]
            return refflow.stack(frames).squeeze(0)
        if image.format == "PNG" and ";16" in image.tile[0][3] and (mode or image.mode != "I;16"):
            absent.refuse("a decoder for 16-bit PNG images, except unconverted grey ones")
        image = ImageOps.exif_transpose(image) if orient else image
        return _pixels(image.convert(_MODES[mode]) if mode else image)
    except OSError as error:
        raise RuntimeError(f"cannot decode the data as {formats}: {error}") from error


def _pixels(image: Any) -> Tensor:
    values = np.array(image.convert("L") if image.mode == "1" else image)
    return refflow.from_numpy(np.atleast_3d(values)).permute(2, 0, 1)


def _encode(image: Tensor, format: str, **options: int) -> Tensor:
    from PIL import Image

    if image.dtype is not refflow.uint8 or image.ndim != 3 or len(image) not in (1, 3):
        raise RuntimeError(
            f"expected a uint8 image with 1 or 3 channels, not {image.dtype} {tuple(image.shape)}"
        )
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(file, format, **options)
    return _from_bytes(file.getvalue())


OPS: dict[str, Kernel] = {
    "image::read_file": _read_file,
    "image::write_file": _write_file,
    "image::decode_image": partial(_decode, "JPEG PNG GIF WEBP"),
    "image::decode_gif": partial(_decode, "GIF"),
    "image::decode_jpeg": partial(_decode, "JPEG"),
    "image::decode_png": partial(_decode, "PNG"),
    "image::decode_webp": partial(_decode, "WEBP"),
    "image::encode_jpeg": lambda image, quality: _encode(image, "JPEG", quality=quality),
    "image::encode_png": lambda image, level: _encode(image, "PNG", compress_level=level),
}
