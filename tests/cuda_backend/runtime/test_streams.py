"""Streams, events and several GPUs. The stand-in fails any use of memory that is not in order."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refflow
from refflow import cuda

pytestmark = pytest.mark.usefixtures("caching")


@pytest.fixture
def two_gpus(gpu):
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def ones(device="cuda"):
    return refflow.ones(300, device=device)


def test_blocks_choose_the_stream_for_their_own_thread():
    outer, inner = cuda.Stream(), cuda.Stream(priority=-1)
    with cuda.stream(outer):
        with inner, cuda.stream(None), ThreadPoolExecutor(1) as pool:
            assert cuda.current_stream() == inner != outer
            assert pool.submit(cuda.current_stream).result() == cuda.default_stream()
        assert cuda.current_stream() == outer
    assert cuda.current_stream() == cuda.default_stream()


def test_streams_that_wait_for_each_other_share_tensors():
    side, x = cuda.Stream(), ones()
    side.wait_stream(cuda.current_stream())
    with side:
        y = x + x + x
    side.record_event().wait()
    assert (x + y).tolist() == [4] * 300


def test_work_really_goes_to_the_chosen_stream(standin, capfd):
    side, x = cuda.Stream(), ones()
    with side:
        x + x
    with pytest.raises(RuntimeError, match="LAUNCH_FAILED"):
        cuda.synchronize()
    assert "race with another stream" in capfd.readouterr().err


def test_freed_block_stays_with_its_stream():
    address = ones().data_ptr()
    with cuda.Stream():
        assert ones().data_ptr() != address
    assert ones().data_ptr() == address


def test_recorded_block_is_used_again_behind_the_other_stream():
    side, x = cuda.Stream(), ones()
    address = x.data_ptr()
    side.wait_stream(cuda.current_stream())
    with side:
        y = x + x
    x.record_stream(side)
    del x
    again = ones()
    cuda.synchronize()
    assert (again.data_ptr(), y.tolist()) == (address, [2] * 300)


def test_late_upload_is_seen_by_every_stream():
    side, x = cuda.Stream(), refflow.rand(300, device="cuda")
    cuda.synchronize()
    with side:
        first = x + x
    second = x + x
    cuda.synchronize()
    assert first.tolist() == second.tolist()


def test_source_of_an_upload_may_change_at_once():
    array, copies = np.zeros(5, np.float32), []
    for value in range(5):
        array[:] = value
        copies.append(refflow.from_numpy(array).to("cuda", non_blocking=True))
    assert [each[4].item() for each in copies] == [0, 1, 2, 3, 4]


def test_events_time_work_once_it_is_done():
    start, end, untimed = cuda.Event(True), cuda.Event(True), cuda.Event()
    assert start.query() and start.device is None
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    for event in (start, untimed, end):
        ones()
        event.record()
    end.synchronize()
    assert start.query() and start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(untimed)


def test_bad_index_raises_when_its_own_stream_is_waited_for():
    with cuda.Stream() as side:
        ones().index_select(0, refflow.tensor([1, 777], device="cuda"))
        with pytest.raises(IndexError, match="777"):
            side.synchronize()
        assert ones().sum().item() == 300


def test_same_call_follows_the_current_device(two_gpus):
    found = [ones().device.index]
    with cuda.device(1), cuda.device(-1):
        found.append(ones().device.index)
    with cuda.Stream(1):
        found.append((ones() + ones()).device.index)
    assert [*found, ones().device.index] == [0, 1, 1, 0]


def test_set_device_in_a_thread_is_for_that_thread(two_gpus):
    def work():
        with cuda.device(0):
            cuda.set_device(1)
            return ones().device.index

    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(work).result(), cuda.current_device()) == (1, 0)


def test_values_and_gradients_cross_between_gpus(two_gpus):
    x = refflow.tensor([[1.0, 2], [3, 4]], device="cuda:0", requires_grad=True)
    y = x[:, 1].to("cuda:1", refflow.float64) * 2 + x[0].to(1)
    y.sum().backward()
    assert (y.device.index, y.tolist(), x.grad.tolist()) == (1, [5, 10], [[1, 3], [0, 2]])
    with pytest.raises(RuntimeError, match="same device"):
        x + y


def test_cpu_tensor_on_one_gpu_reaches_the_other(two_gpus, cuda_backend):
    x, number = ones("cpu") + 1, refflow.ones(()) + 1
    y = (x.to(1) * number).cpu()
    assert (y + x * number).tolist() == [8] * 300


def test_launch_survives_another_library_changing_the_context(two_gpus, gpu):
    from refflow._cuda.runtime import driver

    x = ones()
    x + x
    gpu.api.cuCtxSetCurrent(driver.gpu(1).context)
    assert (x + x).tolist() == [2] * 300


def test_each_gpu_has_a_generator_of_its_own(two_gpus):
    refflow.manual_seed(5)
    states = cuda.get_rng_state_all()
    first = [refflow.rand(3, device=index).tolist() for index in (0, 1)]
    cuda.set_rng_state_all(states)
    cuda.manual_seed(6)
    again = [refflow.rand(3, device=index).tolist() for index in (0, 1)]
    assert again[0] != first[0] and again[1] == first[1]


def test_gpu_that_draws_first_inside_fork_rng_is_put_back():
    from refflow.core.random import cuda_generator

    with refflow.random.fork_rng():
        inside = cuda_generator(77).words(3).tolist()
    assert cuda_generator(77).words(3).tolist() == inside
