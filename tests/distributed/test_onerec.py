"""Ranks share the records of OneRec files."""

import tempfile
from pathlib import Path

import pytest
from distributed.ranks import on_ranks, place

import refflow
from refflow import distributed as dist, nn, sbp
from refflow.onerec import OneRecWriter


@pytest.mark.parametrize("sizes", [[2] * 6, [5, 7], [12]])
@on_ranks
def test_each_record_goes_to_one_rank(sizes):
    rank, size = place()
    if sizes == [5, 7] and size == 2:  # whole files would be dealt, and they are uneven
        sizes = [6, 6]

    def read(batch_size, shuffle=False, **where):
        batch = nn.OneRecReader(files, batch_size, shuffle, "instance", **where)()
        return refflow.decode_onerec(batch, "n", refflow.int64, [12], True, None, [-1])

    with tempfile.TemporaryDirectory() as folder:
        files, lengths = [Path(folder, str(at)) for at in range(len(sizes))], iter(range(1, 13))
        for path, count in zip(files, sizes, strict=True):
            with OneRecWriter(path) as writer:
                for _ in range(count):
                    writer.write({"n": [1] * next(lengths)})
        dist.all_gather_object(dealt := [None] * size, read(12 // size).sum(1).tolist())
        assert sorted(n for each in dealt for n in each) == [*range(1, 13)]

        everywhere = refflow.placement.all("cpu")
        shared = read(12, placement=everywhere, sbp=sbp.split(0))
        assert shared.shape == (12, 12) and shared.to_local().sum(1).tolist() == dealt[rank]
        copies = read(5, True, placement=everywhere, sbp=sbp.broadcast)
        assert copies.sbp == (sbp.broadcast,) and len(copies.to_local()) == 5
        alone = read(3, placement=refflow.placement("cpu", [1]), sbp=sbp.split(0))
        assert alone.tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
