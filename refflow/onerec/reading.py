"""Batches of records from files, without end, divided between ranks."""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from refflow.core import dtypes
from refflow.core.capturing import refuse
from refflow.core.layout import Size, dense
from refflow.distributed.pieces import bounds
from refflow.distributed.sharding import placements
from refflow.distributed.sharding.gathering import told
from refflow.distributed.sharding.spreads import WHOLE, Mesh, Spread, own_rank
from refflow.nn.modules.module import Module
from refflow.onerec.examples import Record
from refflow.onerec.frames import payloads
from refflow.ops.random import randint

Path = str | os.PathLike[str]
Item = TypeVar("Item")


def records_in(path: Path) -> Iterator[Record]:
    """Each record of a file, once and in order."""
    name = os.fspath(path)
    return (Record(name, offset, payload) for offset, payload in payloads(name))


@dataclass(frozen=True)
class Records:
    """A batch, for `decode_onerec`. Of a global one, `own` is this rank's piece."""

    own: list[Record]
    shape: Size
    placement: placements.placement | None = None
    sbp: Any = None


class OneRecReader(Module):
    """Each call gives the next batch. At the end of its files it starts over.

    The ranks divide the files, or the records if there are fewer files than ranks. Without a
    placement, each rank has a batch of `batch_size`; with `split(0)` they share one.
    """

    def __init__(
        self,
        files: Path | Sequence[Path],
        batch_size: int,
        shuffle: bool,
        shuffle_mode: str,
        random_seed: int | None = None,
        shuffle_buffer_size: int = 1024,
        shuffle_after_epoch: bool = False,
        verify_example: bool = True,
        placement: placements.placement | None = None,
        sbp: Any = None,
    ) -> None:
        super().__init__()
        self.files, self.batch_size = _paths(files), batch_size
        for name, size in {
            "batch_size": batch_size,
            "shuffle_buffer_size": shuffle_buffer_size,
        }.items():
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise ValueError(f"OneRecReader(): {name} must be a positive int, not {size!r}")
        if shuffle_mode not in ("batch", "instance"):
            raise ValueError(
                f"OneRecReader(): shuffle_mode must be 'batch' or 'instance', not {shuffle_mode!r}"
            )
        self.placement, self.sbp, self.verify_example = placement, sbp, verify_example
        part, parts, count = _share(batch_size, placement, sbp)
        if random_seed is None and (shuffle or shuffle_after_epoch):
            drawn = int(randint(2**62, [], device="cpu"))
            random_seed = drawn if placement is None else told("OneRecReader", 0, lambda: drawn)
        chooser = random.Random(f"{random_seed} {part}")
        records = _endless(self.files, part, parts, chooser if shuffle_after_epoch else None)
        if shuffle and shuffle_mode == "instance":
            records = _shuffled(records, shuffle_buffer_size, chooser)
        self._batches: Iterator[list[Record]] = (
            list(itertools.islice(records, count)) for _ in itertools.count()
        )
        if shuffle and shuffle_mode == "batch":
            self._batches = _shuffled(self._batches, shuffle_buffer_size, chooser)
        self._failure: Exception | None = None

    def forward(self) -> Records:
        refuse("reads a OneRec file")
        if self._failure:  # the generators have ended
            raise self._failure
        try:
            own = next(self._batches)
        except Exception as error:
            self._failure = error
            raise
        own = [each.verified() for each in own] if self.verify_example else own
        return Records(own, Size([self.batch_size]), self.placement, self.sbp)


_readers: dict[Any, OneRecReader] = {}


def read_onerec(
    files: Path | Sequence[Path],
    batch_size: int,
    random_shuffle: bool,
    shuffle_mode: str,
    shuffle_buffer_size: int = 1024,
    shuffle_after_epoch: bool = False,
    verify_example: bool = True,
    placement: placements.placement | None = None,
    sbp: Any = None,
) -> Records:
    """The next batch of the `OneRecReader` that all calls with these arguments share."""
    head = _paths(files), batch_size, random_shuffle, shuffle_mode, None
    tail = shuffle_buffer_size, shuffle_after_epoch, verify_example, placement
    key = *head, *tail, tuple(sbp) if isinstance(sbp, list) else sbp
    if key not in _readers:
        _readers[key] = OneRecReader(*key)
    batch: Records = _readers[key]()
    return batch


def _paths(files: Path | Sequence[Path]) -> tuple[str, ...]:
    listed = [files] if isinstance(files, str | os.PathLike) else files
    paths = tuple(os.fspath(path) for path in listed)
    if not paths:
        raise ValueError("OneRecReader(): files is empty")
    if missing := [path for path in paths if not os.path.isfile(path)]:
        raise FileNotFoundError(f"OneRecReader(): there is no file {missing[0]}")
    return paths


def _share(batch_size: int, placement: Any, sbp: Any) -> tuple[int, int, int]:
    """Which part of the data this rank reads, of how many, and how many records at a time."""
    if placement is None and sbp is None:
        return own_rank(), len(Mesh.world().ranks), batch_size
    mesh = placements.checked(placement)._mesh
    ways = placements.ways_of(sbp, mesh, 1)
    if not set(ways) <= {0, WHOLE}:
        raise ValueError(f"OneRecReader(): sbp must be split(0) or broadcast, not {sbp}")
    if not mesh.is_here:
        return 0, 1, 0
    splits = [axis for axis, way in enumerate(ways) if way == 0]
    others = mesh.along(splits, mesh.coordinates(own_rank()))
    (count,) = Spread(mesh, ways, dense([batch_size], dtypes.uint8)).piece_shape(own_rank())
    return others.index(own_rank()), len(others), count


def _endless(
    files: Sequence[str], part: int, parts: int, chooser: random.Random | None
) -> Iterator[Record]:
    by_file = len(files) >= parts
    own = list(files[slice(*bounds(len(files), parts, part))] if by_file else files)
    firsts: dict[str, int] = {}  # by file, the first record that is this part's
    seen = 0
    while True:
        is_empty = True
        for path in own:
            first = firsts.setdefault(path, (part - seen) % parts)
            for at, record in enumerate(records_in(path)):
                seen += 1
                if by_file or at % parts == first:
                    is_empty = False
                    yield record
        if is_empty:
            raise ValueError(f"rank {own_rank()} has no record to read in {', '.join(own)}")
        if chooser:
            chooser.shuffle(own)


def _shuffled(items: Iterator[Item], size: int, chooser: random.Random) -> Iterator[Item]:
    """Each item takes the place of one that is drawn from a buffer."""
    buffer = list(itertools.islice(items, size))
    for item in items:
        at = chooser.randrange(size)
        yield buffer[at]
        buffer[at] = item
