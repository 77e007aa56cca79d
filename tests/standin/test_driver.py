"""The stand-in's entry points other than launches: they work, and refuse what a driver refuses."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from standin.harness import CallFailed, driver, enter_standin, launch, load, ok


@pytest.fixture(autouse=True)
def context():
    enter_standin()


@pytest.fixture
def pointer():
    address = int(ok(driver.cuMemAlloc(8)))
    yield address
    ok(driver.cuMemFree(address))


def test_bytes_are_set_and_copied(pointer):
    ok(driver.cuMemcpyHtoD(pointer, np.arange(8, dtype=np.uint8), 8))
    ok(driver.cuMemsetD8(pointer + 1, 9, 2))
    ok(driver.cuMemcpyDtoD(pointer + 5, pointer, 3))
    result = np.zeros(8, np.uint8)
    ok(driver.cuMemcpyDtoH(result, pointer, 8))
    assert result.tolist() == [0, 9, 9, 3, 4, 0, 9, 9]


@pytest.mark.parametrize(
    "call",
    [
        lambda p: driver.cuMemcpyHtoD(p + 1, bytes(8), 8),
        lambda p: driver.cuMemcpyDtoH(bytearray(9), p, 9),
        lambda p: driver.cuMemcpyDtoD(p + 6, p, 3),
        lambda p: driver.cuMemcpyDtoD(p + 1, p, 3),
        lambda p: driver.cuMemsetD8(p - 1, 0, 2),
        lambda p: driver.cuMemFree(p + 1),
        lambda p: driver.cuMemAlloc(0),
    ],
    ids=["upload", "download", "copy", "overlap", "memset", "free", "empty allocation"],
)
def test_bad_range_is_refused(pointer, call):
    with pytest.raises(CallFailed, match="INVALID_VALUE"):
        ok(call(pointer))


def test_memory_is_counted_and_runs_out():
    _, free, total = driver.cuMemGetInfo()
    address = ok(driver.cuMemAlloc(1000))
    assert driver.cuMemGetInfo()[1] == free - 1000
    with pytest.raises(CallFailed, match="OUT_OF_MEMORY"):
        ok(driver.cuMemAlloc(total))
    ok(driver.cuMemFree(address))
    assert driver.cuMemGetInfo()[1] == free
    with pytest.raises(CallFailed, match="INVALID_VALUE"):
        ok(driver.cuMemFree(address))


def test_new_thread_has_no_context():
    with ThreadPoolExecutor(1) as pool:
        assert not int(ok(pool.submit(driver.cuCtxGetCurrent).result()))
        with pytest.raises(CallFailed, match="INVALID_CONTEXT"):
            ok(pool.submit(driver.cuMemAlloc, 8).result())


def test_there_are_two_devices_of_capability_9():
    major = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    assert ok(driver.cuDeviceGetCount()) == 2
    assert ok(driver.cuDeviceGetAttribute(major, ok(driver.cuDeviceGet(0)))) == 9
    with pytest.raises(CallFailed, match="INVALID_DEVICE"):
        ok(driver.cuDeviceGet(2))


def test_errors_have_the_names_that_nvidia_gives_their_numbers():
    named = [result for result in driver.CUresult if not driver.cuGetErrorName(result)[0]]
    assert driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY in named
    for result in named:
        assert ok(driver.cuGetErrorName(result)).decode() == result.name
        assert ok(driver.cuGetErrorString(result))


def on_device(ordinal, call, *arguments):
    ok(driver.cuCtxPushCurrent(ok(driver.cuDevicePrimaryCtxRetain(ordinal))))
    try:
        return ok(call(*arguments))
    finally:
        ok(driver.cuCtxPopCurrent())


def new_stream():
    return ok(driver.cuStreamCreateWithPriority(1, 0))


def test_streams_and_events_belong_to_their_context(pointer):
    foreign = on_device(1, driver.cuStreamCreateWithPriority, 1, 0)
    with pytest.raises(CallFailed, match="INVALID_HANDLE"):
        ok(driver.cuMemsetD8Async(pointer, 0, 8, foreign))
    with pytest.raises(CallFailed, match="INVALID_HANDLE"):
        ok(driver.cuEventRecord(ok(driver.cuEventCreate(0)), foreign))


def test_streams_may_share_memory_only_in_order(pointer):
    first, second, event = new_stream(), new_stream(), ok(driver.cuEventCreate(0))
    ok(driver.cuMemsetD8Async(pointer, 1, 8, first))
    with pytest.raises(CallFailed, match="INVALID_VALUE"):
        ok(driver.cuMemsetD8Async(pointer, 2, 8, second))
    ok(driver.cuEventRecord(event, first))
    ok(driver.cuStreamWaitEvent(second, event, 0))
    ok(driver.cuMemsetD8Async(pointer, 2, 8, second))
    ok(driver.cuStreamSynchronize(second))
    ok(driver.cuMemsetD8Async(pointer, 3, 8, first))


def test_event_has_a_time_only_if_it_is_timed_and_reached():
    timed, untimed = (ok(driver.cuEventCreate(flags)) for flags in (0, 2))
    for event in (untimed, timed):
        ok(driver.cuEventRecord(event, 0))
    with pytest.raises(CallFailed, match="NOT_READY"):
        ok(driver.cuEventElapsedTime(timed, timed))
    ok(driver.cuEventSynchronize(timed))
    assert ok(driver.cuEventElapsedTime(timed, timed)) == 0
    with pytest.raises(CallFailed, match="INVALID_HANDLE"):
        ok(driver.cuEventElapsedTime(untimed, timed))


def test_kernel_keeps_to_its_device_and_asks_for_much_shared_memory():
    module = load('extern "C" __global__ void set(int *to) { *to = 1; }')
    foreign = int(on_device(1, driver.cuMemAlloc, 4))
    with pytest.raises(CallFailed, match="ILLEGAL_ADDRESS"):
        launch(module, "set", foreign)
    kernel = ok(driver.cuModuleGetFunction(module, b"set"))
    own = ((int(ok(driver.cuMemAlloc(4))),), (ctypes.c_longlong,))
    call = (kernel, 1, 1, 1, 1, 1, 1, 64 << 10, 0, own, 0)
    with pytest.raises(CallFailed, match="INVALID_VALUE"):
        ok(driver.cuLaunchKernel(*call))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    ok(driver.cuFuncSetAttribute(kernel, limit, 64 << 10))
    ok(driver.cuLaunchKernel(*call))
    with pytest.raises(CallFailed, match="INVALID_HANDLE"):
        on_device(1, driver.cuLaunchKernel, *call)
