"""Datasets, samplers and collation, against PyTorch."""

from collections import OrderedDict, defaultdict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow

SAMPLERS = {
    "shuffle": lambda data, g: data.RandomSampler(range(9), generator=g),
    "longer": lambda data, g: data.RandomSampler(range(4), num_samples=10, generator=g),
    "replacement": lambda data, g: data.RandomSampler(range(9), True, 70, g),
    "subset": lambda data, g: data.SubsetRandomSampler([5, 7, 9, 11], g),
    "weighted": lambda data, g: data.WeightedRandomSampler([1, 2, 3, 0], 9, generator=g),
    "distinct": lambda data, g: data.WeightedRandomSampler([1, 2, 3, 4], 3, False, g),
    "batches": lambda data, g: data.BatchSampler(data.RandomSampler(range(9)), 4, True),
    "split": lambda data, g: data.random_split(range(10), [0.33, 0.33, 0.34], g)[0],
    "loader": lambda data, g: data.DataLoader(range(9), 4, True, generator=g),
    "unbatched": lambda data, g: data.DataLoader(range(9), None, True, generator=g),
}


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
@as_in_torch
def test_the_order_and_the_stream_afterwards_are_the_same(library, name, own):
    library.manual_seed(1)
    generator = library.Generator().manual_seed(2) if own else None
    sampler = SAMPLERS[name](library.utils.data, generator)
    return len(sampler), list(sampler), list(sampler), library.rand(1)


@pytest.mark.parametrize("size", [2, 7, 10])
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shuffle": False}, {"seed": 3}])
@as_in_torch
def test_ranks_divide_a_dataset(library, size, options):
    kind = library.utils.data.distributed.DistributedSampler
    samplers = [kind(range(size), 5, rank, **options) for rank in range(5)]
    samplers[0].set_epoch(2)
    return [(len(each), list(each)) for each in samplers]


def test_the_rank_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert list(refflow.utils.data.DistributedSampler(range(4), shuffle=False)) == [1, 3]


@as_in_torch
def test_combined_datasets_give_the_same_batches(library):
    data = library.utils.data
    rows = data.TensorDataset(counting(library, 3, 5).t(), library.arange(5))
    sets = [rows, rows + rows, data.Subset(rows, [4, -2, 0]), data.Subset(rows, np.arange(3))]
    sets += [data.StackDataset(rows, range(5)), data.StackDataset(a=rows, b="vwxyz")]
    return [(len(each), each[-1], list(data.DataLoader(each, 2))) for each in sets]


Pair = namedtuple("Pair", "x y")
SAMPLES = {
    "numbers": lambda library, i: (i, i / 2, i > 0, np.float32(i), np.bool_(i), "s", b"b"),
    "arrays": lambda library, i: [np.full((2, 3), i).T, np.array(i), np.zeros((0, 2))],
    "tensors": lambda library, i: [counting(library, 4, 3)[i], counting(library, 3)[i]],
    "strided": lambda library, i: [counting(library, 2, 3).t() * i, counting(library, 0)],
    "mixed": lambda library, i: [library.tensor([i or 0.5]), np.array([i or 0.5])],
    "grad": lambda library, i: counting(library, 2, grad=i > 0),
    "conj": lambda library, i: (counting(library, 2, dtype="complex64") * 1j).conj(),
    "named": lambda library, i: Pair(i, OrderedDict(a=range(2))),
    "factory": lambda library, i: defaultdict(list, a=i),
    "frozen": lambda library, i: MappingProxyType({"a": i}),
}


@pytest.mark.parametrize("name", SAMPLES)
@as_in_torch
def test_collating_keeps_the_structure(library, name):
    samples = [SAMPLES[name](library, i) for i in range(3)]
    data = library.utils.data
    results = data.default_collate(samples), data.default_convert(samples[1])
    return [(type(x).__name__, dict(x) if name == "frozen" else x) for x in results]


@pytest.mark.parametrize(
    "code",
    [
        lambda data: data.default_collate([[1], [1, 2]]),
        lambda data: data.default_collate([np.ones(1), np.ones(2)]),
        lambda data: data.default_collate([np.array(["a"])]),
        lambda data: data.default_collate([None]),
        lambda data: data.DataLoader([1], batch_size=0),
        lambda data: data.DataLoader([], shuffle=True),
        lambda data: data.DataLoader([1], shuffle=True, sampler=[0]),
        lambda data: data.DataLoader([1], 2, batch_sampler=[[0]]),
        lambda data: data.DataLoader([1], num_workers=-1),
        lambda data: data.DataLoader([1], persistent_workers=True),
        lambda data: data.DataLoader(data.ChainDataset([]), shuffle=True),
        lambda data: setattr(data.DataLoader([1]), "batch_size", 2),
        lambda data: data.ConcatDataset([[1]])[-2],
        lambda data: data.random_split(range(10), [5, 4]),
        lambda data: data.DistributedSampler([1], 2, 2),
    ],
)
def test_misuse_raises_as_in_torch(code):
    assert_both_raise(lambda library: code(library.utils.data))


def test_large_samples_stack_alike_on_several_threads():
    samples = [refflow.full((130, 129), float(i)).t() for i in range(3)]
    before = refflow.get_num_threads()
    refflow.set_num_threads(2)
    try:
        batch = refflow.utils.data.default_collate(samples)
    finally:
        refflow.set_num_threads(before)
    assert batch.is_contiguous()
    assert batch.tolist() == [sample.tolist() for sample in samples]
