import io

import pytest

import refflow
from refflow.utils.data import DataLoader, TensorDataset


def test_a_pinned_copy_has_the_values(device):
    x = refflow.tensor([[1.0, 2.0], [3.0, 4.0]]).t()
    pinned = x.pin_memory()
    assert pinned.is_pinned() and not x.is_pinned() and pinned.pin_memory() is pinned
    assert (pinned.to(device) * 2).tolist() == [[2, 6], [4, 8]]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_returns_to_its_device(device, zipped):
    x = refflow.ones(3, device=device) * 2
    refflow.save(x, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    for location, expected in ((None, device), ("cpu", "cpu"), ("cuda", "cuda")):
        loaded = refflow.load(io.BytesIO(file.getvalue()), location)
        assert loaded.device.type == expected and (loaded + 1).tolist() == [3, 3, 3]


def test_workers_compute_on_the_host_with_what_the_gpu_made(cuda_backend):
    rows, scale = refflow.tensor([1.0, 2.0]) * 2, refflow.ones(()) * 3

    def collate(samples):
        return samples[0][0] * scale, refflow.get_backend()

    loader = DataLoader(TensorDataset(rows), num_workers=1, collate_fn=collate, pin_memory=True)
    found = [(x.item(), x.is_pinned(), backend != "cuda") for x, backend in loader]
    assert found == [(6, True, True), (12, True, True)]


@pytest.fixture
def sources(gpu, monkeypatch):
    """The host addresses from which the GPU has been told to copy."""
    sources, call = [], gpu.call

    def noting(name, *arguments):
        sources.extend(arguments[1:2] if name == "cuMemcpyHtoDAsync" else ())
        return call(name, *arguments)

    monkeypatch.setattr(gpu, "call", noting)
    return sources


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_pinned_source_is_read_in_place_if_the_script_allows_it(sources, non_blocking):
    pinned = refflow.arange(100.0).pin_memory()
    uploaded = pinned.cuda(non_blocking=non_blocking)
    assert (sources == [pinned.data_ptr()]) == non_blocking
    assert uploaded.tolist() == list(range(100))


def test_non_blocking_allows_nothing_to_a_later_call(sources):
    pinned = refflow.arange(100.0).pin_memory()
    pinned[3].to("cuda", refflow.float64, non_blocking=True)  # A single number needs no upload.
    pinned.cuda()
    assert sources and pinned.data_ptr() not in sources
