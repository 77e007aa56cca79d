"""Reads an endless stream of batches from OneRec files, and divides it among the ranks."""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from refflow.core.dispatch.queues import note_side_effect
from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import Size, dense
from refflow.distributed.chunks import chunk_bounds
from refflow.distributed.job import get_rank
from refflow.distributed.objects import run_on_one_rank
from refflow.distributed.sharding import placements
from refflow.distributed.sharding.spec import BROADCAST, Mesh, ShardingSpec
from refflow.nn.modules.module import Module
from refflow.onerec.examples import Record
from refflow.onerec.frames import payloads
from refflow.ops.random.uniform_and_normal import randint

Path = str | os.PathLike[str]
Item = TypeVar("Item")


def records_in(path: Path) -> Iterator[Record]:
    """Yields each record of a file once, in order."""
    name = os.fspath(path)
    return (Record(name, offset, payload) for offset, payload in payloads(name))


@dataclass(frozen=True)
class Records:
    """A batch for `decode_onerec`. If the batch is global, `own` has this rank's records."""

    own: list[Record]
    shape: Size
    placement: placements.placement | None = None
    sbp: Any = None


class OneRecReader(Module):
    """Returns the next batch on each call, and starts again when it reaches the end of its files.

    The files are divided among the ranks. If there are fewer files than ranks, the records are
    divided instead. Without a placement, each rank gets `batch_size` records. With `split(0)`, the
    ranks get that many together.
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
        part, parts, count = _assign_part(batch_size, placement, sbp)
        if random_seed is None and (shuffle or shuffle_after_epoch):
            drawn = int(randint(2**62, [], device="cpu"))
            random_seed = (
                drawn if placement is None else run_on_one_rank("OneRecReader", 0, lambda: drawn)
            )
        generator = random.Random(f"{random_seed} {part}")
        records = _cycle_records(
            self.files, part, parts, generator if shuffle_after_epoch else None
        )
        if shuffle and shuffle_mode == "instance":
            records = _shuffled(records, shuffle_buffer_size, generator)
        self._batches: Iterator[list[Record]] = (
            list(itertools.islice(records, count)) for _ in itertools.count()
        )
        if shuffle and shuffle_mode == "batch":
            self._batches = _shuffled(self._batches, shuffle_buffer_size, generator)
        self._failure: Exception | None = None

    def forward(self) -> Records:
        note_side_effect("reads a OneRec file")
        if self._failure:  # The error has closed the generators, so raise it again.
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
    """Returns the next batch of a `OneRecReader` that all calls with equal arguments share."""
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


def _assign_part(batch_size: int, placement: Any, sbp: Any) -> tuple[int, int, int]:
    """Returns this rank's part of the data, the number of parts, and its records per batch."""
    if placement is None and sbp is None:
        return get_rank(), len(Mesh.world().ranks), batch_size
    mesh = placements.check_placement(placement)._mesh
    nd_sbp = placements.parse_nd_sbp(sbp, mesh, 1)
    if not set(nd_sbp) <= {0, BROADCAST}:
        raise ValueError(f"OneRecReader(): sbp must be split(0) or broadcast, not {sbp}")
    if not mesh.has_this_rank:
        return 0, 1, 0
    splits = [axis for axis, each in enumerate(nd_sbp) if each == 0]
    others = mesh.ranks_along(splits, mesh.coordinates(get_rank()))
    (count,) = ShardingSpec(mesh, nd_sbp, dense([batch_size], dtypes.uint8)).shard_shape(get_rank())
    return others.index(get_rank()), len(others), count


def _cycle_records(
    files: Sequence[str], part: int, parts: int, generator: random.Random | None
) -> Iterator[Record]:
    by_file = len(files) >= parts
    own = list(files[slice(*chunk_bounds(len(files), parts, part))] if by_file else files)
    first_records: dict[str, int] = {}  # For each file, this part's first record.
    seen = 0
    while True:
        is_empty = True
        for path in own:
            first = first_records.setdefault(path, (part - seen) % parts)
            for at, record in enumerate(records_in(path)):
                seen += 1
                if by_file or at % parts == first:
                    is_empty = False
                    yield record
        if is_empty:
            raise ValueError(f"rank {get_rank()} has no record to read in {', '.join(own)}")
        if generator:
            generator.shuffle(own)


def _shuffled(items: Iterator[Item], size: int, generator: random.Random) -> Iterator[Item]:
    """Shuffles a stream. Each new item replaces one that is drawn at random from a buffer."""
    buffer = list(itertools.islice(items, size))
    for item in items:
        at = generator.randrange(size)
        yield buffer[at]
        buffer[at] = item
