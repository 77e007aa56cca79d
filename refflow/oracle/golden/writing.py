"""Writes a golden folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from refflow.core import random
from refflow.oracle.bounds.rounding import IEEE, Profile
from refflow.oracle.case import Case
from refflow.oracle.cases import cases_of, select
from refflow.oracle.cases.inputs import DTYPES
from refflow.oracle.golden import entries, files
from refflow.oracle.golden.files import MANIFEST, Stored
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.reports import documents
from refflow.oracle.running.quick import SAMPLE, by_priority
from refflow.oracle.running.trial import main_dtype
from refflow.version import __version__

LARGE = 20_000  # A case with more input elements than this takes megabytes.


class Written(NamedTuple):
    cases: int
    ops: int


def write(
    folder: str | os.PathLike[str],
    only: Sequence[str] = ("*",),
    *,
    seed: int = 0,
    dtypes: Sequence[str] = (),
    quick: bool = False,
    large: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
) -> Written:
    """Writes golden files to a folder that is new, is empty or already holds golden files.

    Earlier golden files are replaced only once the new ones are complete.
    """
    ops = select([only] if isinstance(only, str) else only)
    if unknown := [each for each in dtypes if each not in DTYPES]:
        raise CannotCheckError(f"unknown dtype {unknown[0]!r}; there are {', '.join(DTYPES)}")

    def chosen(op: str) -> Iterator[tuple[str, Case]]:
        """Yields the chosen cases with their ids. An id does not depend on what else is chosen."""
        own = [case for case in cases_of(op, seed) if case.form == op and "out" not in case.kwargs]
        ids = [f"{op}.{number}" for number, case in enumerate(own)]
        wanted = [
            at
            for at, case in enumerate(own)
            if (large or case.size <= LARGE) and (not dtypes or main_dtype(case) in dtypes)
        ]
        if quick:
            wanted = [wanted[at] for at in by_priority([own[at] for at in wanted], seed)]
        return ((ids[at], own[at]) for at in wanted)

    cases = {op: partial(chosen, op) for op in ops}
    return write_cases(folder, cases, seed, SAMPLE if quick else None, progress=progress)


def write_cases(
    folder: str | os.PathLike[str],
    cases: Mapping[str, Callable[[], Iterator[tuple[str, Case]]]],
    seed: int,
    most: int | None = None,
    profile: Profile = IEEE,
    progress: Callable[[str, int, int], None] | None = None,
) -> Written:
    """Writes up to `most` cases of each op. The functions in `cases` yield them with their ids."""
    # The cases of random ops reseed the generator, so its state is saved and restored.
    folder, stream = Path(folder), random.get_rng_state()
    try:
        earlier = _earlier_files(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as draft:
            digests: dict[str, str] = {}
            listed: list[dict[str, Any]] = []
            for done, op in enumerate(cases):
                if progress:
                    progress(op, done, len(cases))
                listed += _write_op(op, cases[op](), Path(draft), digests, most, profile)
            if not listed:
                raise CannotCheckError("none of the chosen ops has such a case that can be stored")
            for name in digests:
                Path(draft, name).replace(folder / name)
        fields = {"refflow": __version__, "seed": seed, "suspects_fail": True, "files": digests}
        text = documents.text(files.FORMAT, files.VERSION, fields, "cases", listed)
        documents.write(folder / MANIFEST, text, files.LARGEST_MANIFEST)
        for name in earlier - digests.keys():
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise CannotCheckError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        random.set_rng_state(stream)
    return Written(len(listed), len(digests))


def _earlier_files(folder: Path) -> set[str]:
    if (folder / MANIFEST).exists():
        return set(files.read_manifest(folder)["files"])
    if folder.exists() and any(not each.name.startswith(".") for each in folder.iterdir()):
        raise CannotCheckError(f"{folder} holds other files; name a new or an empty folder")
    return set()


def _write_op(
    op: str,
    cases: Iterator[tuple[str, Case]],
    folder: Path,
    digests: dict[str, str],
    most: int | None,
    profile: Profile,
) -> list[dict[str, Any]]:
    name = op + files.SUFFIX
    if name.lower() in map(str.lower, digests):  # Some file systems ignore case.
        name = f"{op}-2{files.SUFFIX}"
    listed = []
    tensors: dict[str, Stored] = {}
    for id, case in cases:
        try:
            fields, stored = entries.entry(case, id, profile)
        except entries.OnlyInPythonError:
            continue
        listed.append({"id": id, "file": name, **fields})
        tensors |= stored
        if len(listed) == most:
            break
    if listed:
        files.save(tensors, folder / name)
        digests[name] = files.digest(folder / name)
    return listed
