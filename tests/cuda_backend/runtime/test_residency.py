"""When bytes move between the host and the GPU, and that neither side ever reads stale ones."""

import numpy as np
import pytest

import refflow

BYTES = 4000


def on_host():
    with refflow.set_backend("reference"):
        return refflow.ones(BYTES // 4)


def test_storage_moves_once_and_comes_back_when_the_host_looks(cuda_backend, traffic):
    x = on_host()
    y = (x + x) * x + 1
    assert (y.device.type, traffic["up"], traffic["down"]) == ("cpu", BYTES, 0)
    assert (y[0].item(), y[1].item(), x[0].item()) == (3, 3, 1)
    assert traffic["down"] == BYTES


def test_each_side_sees_what_the_other_wrote(cuda_backend):
    x = on_host()
    assert x.sum().item() == 1000
    with refflow.set_backend("reference"):
        x.data[0] += 1
    assert x.sum().item() == 1001
    x[1] += 1
    with refflow.set_backend("reference"):
        x[2] += 1
    x[3] += 1
    assert x[:5].tolist() == [2, 2, 2, 2, 1]


def test_storage_that_is_overwritten_whole_is_not_uploaded(cuda_backend, traffic):
    x = on_host().fill_(5)
    assert (traffic["up"], x[-1].item()) == (0, 5)


def test_shared_storage_sends_only_the_span_that_is_used(cuda_backend, traffic):
    array = np.zeros(1000, np.float32)
    refflow.from_numpy(array)[10:20].add_(1)
    assert (traffic["up"], traffic["down"]) == (40, 40)
    assert array.nonzero()[0].tolist() == list(range(10, 20))


def test_write_to_a_shared_storage_spares_the_gaps(cuda_backend):
    array = np.arange(6, dtype=np.float32)
    refflow.from_numpy(array)[::2] = 9
    assert array.tolist() == [9, 1, 9, 3, 9, 5]


def test_gpu_sees_numpy_write_while_it_shares_and_after(cuda_backend, traffic):
    x = refflow.zeros(4)
    array = x.numpy()
    for expected in (4, 8):
        array += 1
        assert x.sum().item() == expected
    refflow.sum(refflow.ones(3, 4), 0, out=x)
    assert array.tolist() == [3] * 4
    array[0] = 0
    del array
    assert x.sum().item() == 9
    traffic.clear()
    x.add_(1)
    assert traffic == {"launches": 1}


def test_overlapping_arrays_are_read_before_they_are_written(cuda_backend):
    array = np.arange(5, dtype=np.float32)
    refflow.from_numpy(array[1:]).copy_(refflow.from_numpy(array[:-1]))
    assert array.tolist() == [0, 0, 1, 2, 3]


def test_copy_between_devices_moves_only_its_elements(gpu, traffic):
    x = on_host()
    y = x[:10].cuda()
    x[10:20] = y + 1
    assert (traffic["up"], traffic["down"]) == (40, 40)
    assert x._storage.remote is None
    assert x[9:21].tolist() == [1, *[2] * 10, 1]


def test_copy_between_devices_casts_and_transposes(gpu):
    x = refflow.zeros(3, 2)
    x.t().copy_(refflow.tensor([[1, 2, 3], [4, 5, 6]], device="cuda"))
    assert x.to("cuda", refflow.int64).cpu().tolist() == [[1, 4], [2, 5], [3, 6]]


def test_cpu_copy_is_on_the_host_at_once_and_is_its_own(gpu):
    x = refflow.ones(3, device="cuda")
    y = x.cpu()
    x.add_(1)
    assert y._storage.remote is None
    assert (x.tolist(), y.tolist()) == ([2] * 3, [1] * 3)


def test_cuda_tensor_computes_on_the_gpu_under_any_backend(gpu, traffic):
    x = refflow.ones(3, device="cuda")
    traffic.clear()
    with refflow.set_backend("reference"):
        y = x + refflow.tensor(2.0)
    assert traffic == {"launches": 1}
    assert y.tolist() == [3] * 3


def test_devices_do_not_mix(gpu):
    with pytest.raises(RuntimeError, match="same device"):
        refflow.ones(3, device="cuda") + refflow.ones(3)


def test_draws_keep_the_hosts_stream_even_in_strict_mode(device, monkeypatch):
    monkeypatch.setattr("refflow._cuda.backend.exact_rng", device == "cuda")
    with refflow.set_backend("reference"):
        refflow.manual_seed(3)
        expected = (refflow.rand(5) * 2).tolist()
    before = refflow.cuda.round_trips()
    refflow.manual_seed(3)
    assert (refflow.rand(5, device=device) * 2).tolist() == expected
    assert refflow.cuda.round_trips() == before
