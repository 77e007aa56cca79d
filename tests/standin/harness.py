"""Compiling and launching CUDA C++ with the bare bindings, for the tests of the stand-in."""

import ctypes

import numpy as np
import pytest

REASON = "needs the cuda extra"
driver = pytest.importorskip("cuda.bindings.driver", reason=REASON)
nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason=REASON)


class CallFailed(Exception):
    pass


def ok(returned):
    """The last thing that a call returned, unless the first says that it failed."""
    if returned[0]:
        raise CallFailed(returned[0].name)
    return returned[-1]


def enter_standin():
    """Make the stand-in's context current, or skip the test if that is not the driver."""
    try:
        ok(driver.cuInit(0))
        name = ok(driver.cuDeviceGetName(64, 0))
    except (RuntimeError, CallFailed):
        name = b""
    if not name.startswith(b"Stand-in"):
        pytest.skip("tests the stand-in driver: run it under tests/with-standin-gpu")
    ok(driver.cuCtxSetCurrent(ok(driver.cuDevicePrimaryCtxRetain(0))))


def compile_cubin(source, options=(b"-arch=sm_90", b"-lineinfo")):
    program = ok(nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], []))
    if nvrtc.nvrtcCompileProgram(program, len(options), list(options))[0]:
        log = bytearray(ok(nvrtc.nvrtcGetProgramLogSize(program)))
        ok(nvrtc.nvrtcGetProgramLog(program, log))
        raise CallFailed(log.decode())
    cubin = bytearray(ok(nvrtc.nvrtcGetCUBINSize(program)))
    ok(nvrtc.nvrtcGetCUBIN(program, cubin))
    return bytes(cubin)


def load(source):
    return ok(driver.cuModuleLoadData(compile_cubin(source)))


def launch(module, name, *arguments, grid=(1, 1, 1), block=(32, 1, 1), shared_bytes=0):
    """Run a kernel on copies of the arrays, and copy them back. Other arguments are 64-bit."""
    kernel = ok(driver.cuModuleGetFunction(module, name.encode()))
    values, copies = [], []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            pointer = int(ok(driver.cuMemAlloc(argument.nbytes)))
            ok(driver.cuMemcpyHtoD(pointer, argument, argument.nbytes))
            copies.append((argument, pointer))
            argument = pointer
        values.append(argument)
    packed = tuple(values), (ctypes.c_longlong,) * len(values)
    try:
        ok(driver.cuLaunchKernel(kernel, *grid, *block, shared_bytes, 0, packed, 0))
        for array, pointer in copies:
            ok(driver.cuMemcpyDtoH(array, pointer, array.nbytes))
        ok(driver.cuCtxSynchronize())
    finally:
        for _, pointer in copies:
            ok(driver.cuMemFree(pointer))
