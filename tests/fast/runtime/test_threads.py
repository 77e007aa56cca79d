import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from fast.differential import assert_same, on_kernels, small_integers, tensor_of

import refflow
from refflow import set_num_threads
from refflow._fast.runtime.native import lib

LARGE = 1 << 18


def run_python(script, **environment):
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "REFFLOW_BACKEND": "fast", **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()


def test_workers_start_only_for_large_work_and_stop_when_the_pool_shrinks():
    set_num_threads(1)
    set_num_threads(4)
    on_kernels(refflow.neg, small_integers(100))
    assert lib.count_running_workers() == 0
    on_kernels(refflow.neg, small_integers(LARGE))
    assert (lib.get_num_threads(), lib.count_running_workers()) == (4, 3)
    set_num_threads(2)
    on_kernels(refflow.neg, small_integers(LARGE))
    assert (lib.get_num_threads(), lib.count_running_workers()) == (2, 1)


def test_no_thread_keeps_the_working_memory_of_a_large_call():
    script = """
        import mmap, refflow
        from refflow._fast.runtime.allocator import empty_cache

        def resident():
            empty_cache()
            return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

        refflow.set_num_threads(2)
        x = refflow.rand(2, 1 << 21)
        before = resident()
        x.argsort()  # Each line takes 64 MiB.
        print(resident() - before)
    """
    assert int(run_python(script)[0]) < 16 << 20


def test_any_number_of_threads_gives_the_same_bits(isa):
    normal = np.random.default_rng(0).normal
    x = tensor_of(normal(size=(700, 900)), refflow.float64)
    a = tensor_of(normal(size=(150, 700)), refflow.float32)
    b = tensor_of(normal(size=(700, 213)), refflow.float32)
    images = tensor_of(normal(size=(3, 24, 40, 41)), refflow.float32)

    def compute():
        weight = refflow.zeros(24, 24, 3, 3, requires_grad=True)
        (of_weight,) = refflow.autograd.grad(
            refflow.conv2d(images, weight, padding=1), weight, images
        )
        return x.sum(), x.sum(0), x.sum(1), a @ b, of_weight

    set_num_threads(1)
    expected = on_kernels(compute)
    for count in (2, 3, 7):
        set_num_threads(count)
        assert_same(on_kernels(compute), expected)


def test_python_threads_may_run_kernels_while_the_pool_is_resized():
    factors = [small_integers(200 + seed, 200 + seed) for seed in range(4)]
    expected = [a.numpy() @ a.numpy() + a.numpy() for a in factors]

    def compute(a):
        results = []
        for turn in range(20):
            results.append((a @ a + a).numpy())
            set_num_threads(1 + turn % 4)
        return results

    with ThreadPoolExecutor(4) as pool:
        everything = list(pool.map(lambda a: on_kernels(compute, a), factors))
    for results, wanted in zip(everything, expected, strict=True):
        for result in results:
            np.testing.assert_array_equal(result, wanted)


def test_a_child_forked_in_the_middle_of_a_kernel_has_a_pool_of_its_own():
    script = """
        import os, threading, refflow
        from refflow._fast.runtime.native import lib

        a = refflow.ones(300, 300)
        a @ a
        done = threading.Event()

        def keep_busy():
            while not done.is_set():
                a @ a

        busy = threading.Thread(target=keep_busy)
        busy.start()
        for _ in range(5):
            if not (child := os.fork()):
                right = bool(((a @ a).numpy() == 300).all())
                os._exit(10 * right + lib.count_running_workers())
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        done.set()
    """
    assert run_python(script, OMP_NUM_THREADS="3") == ["12"] * 5


def test_a_lack_of_working_space_raises_and_harms_nothing():
    script = """
        import resource, refflow

        size = 1 << 20  # the gradient folds a block of 224 floats for each tap: 900 MiB
        x = refflow.ones(1, 1, 1, size, requires_grad=True)
        y = refflow.conv2d(x, refflow.ones(1, 1, 1, size))
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), -1))
        try:
            y.backward(refflow.ones_like(y))
        except RuntimeError as error:
            print("working space" in str(error))
        print((refflow.ones(50, 50) @ refflow.ones(50, 50)).sum().item())
    """
    assert run_python(script, OMP_NUM_THREADS="1") == ["True", "125000.0"]
