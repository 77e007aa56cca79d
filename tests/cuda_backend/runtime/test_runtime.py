"""Starting CUDA, threads and forks, memory, round trips, and errors that kernels find."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import refflow
from refflow._cuda.runtime import round_trips


def run(script, **environment):
    """What a script prints in a process of its own."""
    command = [sys.executable, "-c", f"import os, sys, refflow\n{script}"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


ASK_FOR_CUDA = """
refflow.set_backend("reference")
assert not refflow.cuda.is_available() and refflow.cuda.device_count() == 0
for ask in [
    lambda: refflow.set_backend("cuda"),
    lambda: refflow.ones(1, device="cuda"),
    refflow.cuda.synchronize,
]:
    try:
        ask()
    except RuntimeError as error:
        print(error)
assert refflow.get_backend() == "reference" and (refflow.ones(1) + 1).item() == 2
"""
NOT_FOUND = """
from cuda.bindings import {module}
def not_found(*arguments):
    raise RuntimeError("cannot open the library")
{module}.{function} = not_found
"""


def test_import_loads_neither_the_backend_nor_cuda_python():
    assert run("print({'cuda', 'refflow._cuda'} & set(sys.modules))") == "set()\n"


def test_missing_package_is_named():
    assert run("sys.modules['cuda'] = None" + ASK_FOR_CUDA).count(".[cuda]") == 3


def test_missing_driver_is_named():
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    script = NOT_FOUND.format(module="driver", function="cuInit") + ASK_FOR_CUDA
    assert run(script).count("no NVIDIA driver") == 3


def test_missing_compiler_is_named(gpu):
    script = NOT_FOUND.format(module="nvrtc", function="nvrtcVersion") + ASK_FOR_CUDA
    assert run(script).count("NVRTC is not installed") == 3


def test_missing_device_is_named(gpu):
    assert run(ASK_FOR_CUDA, CUDA_VISIBLE_DEVICES="").count("NO_DEVICE") == 3


def test_old_driver_is_named(standin):
    assert run(ASK_FOR_CUDA, STANDIN_DRIVER_VERSION="12080").count("CUDA 12; update it") == 3


def test_exact_stream_is_chosen_by_argument_or_environment(gpu):
    script = """
from refflow._cuda import backend
print(backend.draws_exactly)
with refflow.set_backend("cuda", exact_rng=False):
    print(backend.draws_exactly)
print(backend.draws_exactly)
"""
    assert run(script, REFFLOW_EXACT_RNG="1").split() == ["True", "False", "True"]


def test_environment_chooses_backend_and_strictness_without_the_c_extension(gpu):
    script = """
sys.modules["refflow._fast._native"] = None
print(refflow.get_backend(), refflow.cuda.is_strict(), (refflow.ones(2) + 1).cuda().cpu().tolist())
"""
    found = run(script, REFFLOW_BACKEND="cuda", REFFLOW_CUDA_STRICT="1")
    assert found == "cuda True [2.0, 2.0]\n"


def test_forked_child_gets_an_error_and_the_parent_goes_on(gpu):
    script = """
x, on_host = refflow.ones(2, device="cuda") + 1, refflow.ones(2)
if os.fork() == 0:
    for use in [x.tolist, lambda: x + 1, x.cos, on_host.cuda]:
        try:
            use()
        except RuntimeError as error:
            print(error)
    print(refflow.cuda.is_available(), (on_host + 1).tolist())
    sys.exit()
assert os.wait()[1] == 0
print(x.tolist())
"""
    printed = run(script)
    assert printed.count("'spawn'") == 4
    assert printed.endswith("False [2.0, 2.0]\n[2.0, 2.0]\n")


def test_namespace_describes_the_device(gpu):
    cuda = refflow.cuda
    assert (cuda.is_available(), cuda.is_initialized(), cuda.current_device()) == (True, True, 0)
    properties = cuda.get_device_properties(0)
    assert (properties.major, properties.minor) == cuda.get_device_capability()
    assert (properties.warp_size, properties.total_memory) == (32, cuda.mem_get_info()[1])
    assert isinstance(cuda.FloatTensor([1, 2]), cuda.FloatTensor)
    for device in (None, 0, "cuda", refflow.device("cuda:0")):
        assert cuda.get_device_name(device) == gpu.name
        assert cuda.synchronize(device) is None
    with pytest.raises(ValueError, match="cuda device"):
        cuda.synchronize("cpu")
    with pytest.raises(RuntimeError, match="cuda:99"):
        refflow.ones(1, device="cuda:99")


def test_threads_compute_and_free_in_contexts_of_their_own(gpu):
    shared = refflow.ones(100)

    def work(n):
        with refflow.set_backend("cuda"):
            return (shared + n).sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == [100 * (n + 1) for n in range(20)]


def test_impossible_allocation_raises_with_its_size_and_work_goes_on(device):
    with pytest.raises(RuntimeError, match=r"CUDA out of memory.* 4,398,046,511,104 bytes"):
        refflow.empty(2**40, device=device)
    assert refflow.ones(2, device=device).tolist() == [1, 1]


def test_failed_driver_call_names_itself_and_the_error(gpu):
    with pytest.raises(RuntimeError, match="cuMemAlloc failed with CUDA_ERROR_INVALID_VALUE"):
        gpu.call("cuMemAlloc", 0)


def test_round_trip_is_right_counted_and_warned_of_once(device, monkeypatch):
    monkeypatch.setattr(round_trips, "_warned_of", set())
    refflow.cuda.set_strict(False)
    x, before = refflow.full((2,), 0j, device=device), refflow.cuda.round_trips()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = x.acosh().mul_(0).add_(1).acosh_()
    assert (y.real + 2).tolist() == [2, 2]
    assert refflow.cuda.round_trips() - before == {"acosh": 2}
    assert ["acosh has no CUDA kernel for complex64" in str(each.message) for each in caught] == [
        True
    ]


def test_round_trip_is_an_error_in_strict_mode_and_changes_nothing(device):
    x = refflow.full((2,), 1j, device=device)
    with pytest.raises(NotImplementedError, match=r"acosh has no CUDA kernel.*strict"):
        x.acosh_()
    assert x.tolist() == [1j, 1j]


@pytest.mark.parametrize("wait", [lambda y: refflow.cuda.synchronize(), lambda y: y.cpu(), repr])
def test_zero_divisor_on_the_gpu_raises_once_at_the_next_wait(gpu, wait, traffic):
    x = refflow.arange(4, device="cuda")
    y = x % x + 1
    assert traffic["down"] == 0
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*remainder"):
        wait(y)
    assert (x % (x + 1)).tolist() == [0, 1, 2, 3]


def test_zero_number_as_divisor_raises_at_once(device):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        refflow.arange(4, device=device) // 0


def test_zero_divisor_among_cpu_tensors_raises_at_once_and_changes_nothing(cuda_backend):
    x = refflow.full((4,), 12)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x //= refflow.arange(4)
    assert x.tolist() == [12] * 4
    assert (x // refflow.arange(1, 5)).tolist() == [12, 6, 4, 3]
