"""Writes the files from which TensorBoard's projector shows embeddings."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

from refflow.utils.tensorboard import media


def write_embedding(
    log_dir: Path, tag: str, step: int, vectors: Any, labels: Any, images: Any, header: Any
) -> None:
    """Writes one table of vectors, and adds it to the projector's configuration."""
    if (table := media.to_array(vectors)).ndim != 2:
        raise ValueError(f"the embeddings must be a matrix, not of shape {table.shape}")
    for name, given in ("metadata", labels), ("label_img", images):
        if given is not None and len(given) != len(table):
            raise ValueError(f"{name} has {len(given)} items for {len(table)} embeddings")
    folder = Path(f"{step:05}", quote(tag, safe="").replace(".", "%2E"))
    (log_dir / folder).mkdir(parents=True, exist_ok=True)
    config, config_path = ProjectorConfig(), log_dir / "projector_config.pbtxt"
    if config_path.exists():
        text_format.Parse(config_path.read_text(), config)
    entry = config.embeddings.add(tensor_name=f"{tag}:{step:05}")
    entry.tensor_path = _write_rows(log_dir, folder / "tensors.tsv", table.tolist())
    if labels is not None:
        rows = [header, *labels] if header else [[label] for label in labels]
        entry.metadata_path = _write_rows(log_dir, folder / "metadata.tsv", rows)
    if images is not None:
        cells = np.moveaxis(media.to_array(images), 1, -1)
        side = math.ceil(math.sqrt(len(cells)))
        square = np.pad(cells, [(0, side * side - len(cells)), (0, 0), (0, 0), (0, 0)])
        entry.sprite.image_path = str(folder / "sprite.png")
        entry.sprite.single_image_dim.extend([cells.shape[2], cells.shape[1]])
        media.as_image(media.grid(square, side), "HWC").save(log_dir / entry.sprite.image_path)
    config_path.write_text(text_format.MessageToString(config))


def _write_rows(log_dir: Path, path: Path, rows: Sequence[Sequence[Any]]) -> str:
    """Writes tab-separated values. The format has no quoting, so separators become spaces."""
    lines = ("\t".join(re.sub(r"[\t\r\n]", " ", str(cell)) for cell in row) for row in rows)
    (log_dir / path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)
