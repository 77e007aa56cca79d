"""Compiles CUDA C++ to a cubin with NVRTC, and caches it on disk. This needs no GPU."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from refflow._cuda.runtime.packages import binding, missing_package

# Line information costs nothing at run time, and lets profilers and sanitizers name source lines.
OPTIONS = ("--std=c++17", "-lineinfo", "--device-as-default-execution-space")
DIGEST_BYTES = hashlib.sha256().digest_size


def cubin(source: str, architecture: str) -> bytes:
    """Returns the machine code of `source`, which may include the files of `cuda_src/`."""
    options = (*OPTIONS, f"--gpu-architecture={architecture}")
    key = repr((source, included_by(source), options, version()))
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    code = _read_entry(path)
    if code is None:
        code, _ = compile_with_log(source, options)
        _write_entry(path, code)
    return code


def compile_with_log(source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """Compiles without the cache, and returns the cubin and the compiler's log."""
    names = [name.encode() for name in headers()]
    texts = [text.encode() for text in headers().values()]
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"main.cu", len(names), texts, names)
    try:
        flags = [option.encode() for option in options]
        (status,) = binding("nvrtc").nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC failed with {status.name}:\n{log}\nThe source:\n{source}")
        return _fetch("nvrtcGetCUBIN", program), log
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def version() -> tuple[int, int]:
    nvrtc = binding("nvrtc")
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:  # The bindings look for the library at their first call.
        raise missing_package("NVRTC") from error
    return major, minor


def architectures() -> list[int]:
    """Returns the architectures that this NVRTC can compile for, where 90 stands for sm_90."""
    return list(_call("nvrtcGetSupportedArchs")[0])


@functools.cache
def headers() -> dict[str, str]:
    """Returns the text of each source file, by its path within `cuda_src/`."""
    try:
        folder = resources.files("refflow.cuda_src")
    except ModuleNotFoundError:  # refflow is running from a clone, without being installed.
        folder = Path(__file__).parents[3] / "cuda_src"
    return dict(_sources_under(folder, ""))


def _sources_under(folder: Traversable, prefix: str) -> Iterator[tuple[str, str]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _sources_under(entry, f"{prefix}{entry.name}/")
        elif entry.name.endswith((".cu", ".cuh", ".h")):
            yield prefix + entry.name, entry.read_text("utf-8")


def included_by(source: str) -> dict[str, str]:
    """Returns the files of `cuda_src/` that `source` may include, directly or not."""
    found: dict[str, str] = {}
    texts = [source]
    for text in texts:
        for name in re.findall(r'["<]([\w./]+\.(?:cuh?|h))[">]', text):
            if name in headers() and name not in found:
                found[name] = headers()[name]
                texts.append(found[name])
    return found


def cache_folder() -> Path:
    if chosen := os.environ.get("REFFLOW_CACHE_DIR"):
        return Path(chosen, "cuda")
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache, "refflow", "cuda")


def _read_entry(path: Path) -> bytes | None:
    """Reads an entry and checks its digest, because the driver may crash on a damaged cubin."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    code, digest = entry[:-DIGEST_BYTES], entry[-DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write_entry(path: Path, code: bytes) -> None:
    """Writes an entry atomically. Errors are ignored, since a missing entry only costs time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(code + hashlib.sha256(code).digest())
            draft.replace(path)


def _call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(binding("nvrtc"), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return list(results)


def _fetch(name: str, program: object) -> bytes:
    """Fetches text or code from NVRTC, with one call for the size and one to fill a buffer."""
    (size,) = _call(f"{name}Size", program)
    buffer = bytearray(size)
    _call(name, program, buffer)
    return bytes(buffer)
