"""`save` and `load`. The formats are imported on first use, because `zipfile` is slow to import."""

from __future__ import annotations

import os
import pickle
from contextlib import nullcontext
from functools import partial
from typing import Any

from refflow.core.tensor import devices, dtypes
from refflow.serialization import safetensors
from refflow.serialization.destination import File, writing
from refflow.serialization.formats import Format, identify
from refflow.serialization.source import CheckpointError, Source


def save(
    obj: object,
    f: File,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    *,
    global_dst_rank: int | None = None,
) -> None:
    """Writes an object in PyTorch's format. An existing file is replaced atomically.

    A view is saved with its whole storage, so clone it first if that is large. With
    `global_dst_rank`, every rank must call `save`, and that rank gathers the global tensors and
    writes the file.
    """
    from refflow.serialization import archive, legacy, pickling

    is_legacy = not _use_new_zipfile_serialization
    pickled = partial(pickling.pickled, obj, pickle_module, pickle_protocol, is_legacy)

    def write(content: Any) -> None:
        with writing(f) as destination:
            (legacy.write if is_legacy else archive.write)(destination, *content)

    if global_dst_rank is None:
        write(pickled())
    else:
        from refflow.distributed.sharding import checkpoints

        checkpoints.save(global_dst_rank, pickled, write)


def load(
    f: File,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    verify: bool = True,
    global_src_rank: int | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Reads a file written by `save` or `torch.save`, or a safetensors file.

    - `map_location` is a device, a dict that maps saved devices to others, or a function that takes
      a storage and its saved device and returns a storage or None.
    - `weights_only` restricts the file to the allow-list, unless it is False or a `pickle_module`
      is given. An unrestricted file can run any code.
    - `mmap` reads tensors from the file on demand. Writes to them do not change the file.
    - `verify` checks the tensors of a zip file against their checksums. With `mmap`, this reads the
      file once without keeping it in memory.
    - `global_src_rank` makes that rank read the file. Every rank must call `load`, and each tensor
      becomes a global tensor that is placed on that rank alone.
    """
    if global_src_rank is not None:
        from refflow.distributed.sharding import checkpoints

        options: dict[str, Any] = {"weights_only": weights_only, "mmap": mmap, "verify": verify}
        read = partial(load, f, map_location, pickle_module, **options, **pickle_load_args)
        return checkpoints.load(global_src_rank, read)

    from refflow.serialization import archive, legacy
    from refflow.serialization.unpickling import Reader

    is_path = isinstance(f, str | os.PathLike)
    if not is_path and not hasattr(f, "read"):
        raise AttributeError(f"load(): expected a path or a file to read, not {type(f).__name__}")
    if mmap and not is_path:
        raise ValueError("load(): mmap=True needs a path, not a file object")
    if weights_only and pickle_module is not None:
        raise RuntimeError("load(): a pickle_module cannot be combined with weights_only=True")
    if not (callable(map_location) or isinstance(map_location, dict | None)):
        map_location = devices.supported(map_location)
    if weights_only is not None and not weights_only:
        pickle_module = pickle_module or pickle
    reader = Reader(map_location, pickle_module, pickle_load_args, verify)
    with open(f, "rb") if isinstance(f, str | os.PathLike) else nullcontext(f) as file:
        try:
            with Source(file, bool(mmap)) as source:
                format = identify(source)
                if format is Format.SAFETENSORS:
                    return safetensors.read(source, lambda s: reader.place(s, dtypes.uint8, "cpu"))
                return (archive.read if format is Format.ZIP else legacy.read)(source, reader)
        except CheckpointError as error:
            error.args = (f"cannot load {getattr(file, 'name', 'the file')}: {error}",)
            raise
