"""`save` and `load`. The formats are imported when they are used, since `zipfile` loads slowly."""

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
    """Writes an object in PyTorch's format. A path is replaced only once the new file is whole.

    A view takes its whole storage along: clone it first if that is large. With
    `global_dst_rank`, all ranks must call it, and that one gathers the global tensors and writes.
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
    """Reads what `save` or `torch.save` wrote, or a safetensors file.

    - `map_location`: a device, a dict from saved devices to others, or a function of a storage and
      its saved device that returns a storage or None.
    - `weights_only`: unless this is False or a `pickle_module` is given, the file may use only
      what is on the allow-list. Otherwise it can run any code.
    - `mmap`: tensors are read from the file when they are used. Writes do not reach it.
    - `verify`: tests a zip file's tensors against their checksums. With `mmap` that reads the
      file once, without keeping it in memory.
    - `global_src_rank`: all ranks call, and this one reads. Each tensor is global, on it alone.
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
        raise RuntimeError("load(): a pickle_module cannot be held to weights_only=True")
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
