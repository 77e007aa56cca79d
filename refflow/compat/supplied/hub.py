"""The part of `torch.hub` that downloads weights. It shares PyTorch's cache."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from refflow.serialization import load
from refflow.serialization.destination import writing

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")
_CHUNK = 1 << 20
_chosen_dir: str | None = None


def _get_torch_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(cache, "torch")))


def get_dir() -> str:
    return _chosen_dir or os.path.join(_get_torch_home(), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    global _chosen_dir
    _chosen_dir = os.path.expanduser(d)


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Downloads to `dst`, which is kept only if it is complete and matches `hash_prefix`."""
    from urllib.request import urlopen

    from rich.console import Console
    from rich.progress import Progress

    digest = hashlib.sha256()
    bar = Progress(console=Console(stderr=True), disable=not progress, transient=True)
    with urlopen(url) as source, writing(os.path.expanduser(dst)) as file, bar:
        size, received = int(source.headers.get("Content-Length", 0)), 0
        task = bar.add_task(os.path.basename(dst), total=size or None)
        while chunk := source.read(_CHUNK):
            file.write(chunk)
            digest.update(chunk)
            received += len(chunk)
            bar.update(task, completed=received)
        if received < size:
            raise RuntimeError(f"{url} ended after {received:,} of {size:,} bytes")
        if not digest.hexdigest().startswith(hash_prefix or ""):
            raise RuntimeError(f"{url} has the hash {digest.hexdigest()}, not {hash_prefix}...")


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """Downloads a checkpoint unless it is cached. `check_hash` uses the hash in its name."""
    folder = Path(model_dir or Path(get_dir(), "checkpoints"))
    path = folder / (file_name or os.path.basename(urlparse(url).path))
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        found = HASH_REGEX.search(path.name) if check_hash else None
        download_url_to_file(url, path, found and found[1], progress)
    return load(path, map_location, weights_only=weights_only)


def _tqdm(*args: Any, **kwargs: Any) -> Any:
    from tqdm import tqdm

    return tqdm(*args, **kwargs)


def names() -> dict[str, Any]:
    functions = _get_torch_home, get_dir, set_dir, download_url_to_file, load_state_dict_from_url
    return {f"hub.{function.__name__}": function for function in (*functions, urlparse)} | {
        "hub.HASH_REGEX": HASH_REGEX,
        "hub.tqdm": _tqdm,
        "utils.model_zoo.load_url": load_state_dict_from_url,
        "utils.model_zoo.tqdm": _tqdm,
    }
