"""The two stacks of modes, which are the only ways to intercept a call."""

import threading

import pytest
from twins import as_in_torch

import refflow
from refflow.core.dispatch.primitive_modes import KernelMode, TransformMode


def logging(lib, log, label=""):
    class Logging(lib.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            log.append(label + func.__name__)
            return func(*args, **(kwargs or {}))

    return Logging()


@as_in_torch
def test_a_function_mode_sees_each_public_call_once(lib):
    x, log = lib.ones(2, 3), []
    with logging(lib, log):
        lib.nn.functional.softmax(lib.add(x, x).t(), 0).exp_()
        lib.zeros(3)
    return log


@as_in_torch
def test_the_innermost_function_mode_is_asked_first(lib):
    x, log = lib.ones(2), []
    with logging(lib, log, "outer "), logging(lib, log, "inner "):
        x.sin()
    return log


@as_in_torch
def test_a_function_mode_may_replace_the_result(lib):
    class SineIsCosine(lib.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (lib.cos if func is lib.sin else func)(*args, **(kwargs or {}))

    x = lib.zeros(2, requires_grad=True)
    with SineIsCosine():
        y = lib.sin(x)
    y.sum().backward()
    return y, x.grad


@as_in_torch
def test_a_function_mode_comes_before_a_subclass(lib):
    log = []

    class Noting(lib.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            log.append("subclass")
            return super().__torch_function__(func, types, args, kwargs)

    x = lib.ones(2).as_subclass(Noting)
    with logging(lib, log):
        y = x.sin()
    return log[:2], type(y) is Noting


@as_in_torch
def test_a_function_mode_sees_the_arguments_before_autocast_does(lib):
    seen = []

    class Dtypes(lib.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.extend(str(x.dtype).rpartition(".")[2] for x in args if isinstance(x, lib.Tensor))
            return func(*args, **(kwargs or {}))

    x = lib.ones(2, 2)
    with Dtypes(), lib.autocast("cpu"):
        y = lib.mm(x, x)
    return seen, y


def test_a_mode_belongs_to_its_thread_and_ends_with_an_error():
    x, log = refflow.ones(2), []
    with pytest.raises(RuntimeError), logging(refflow, log):
        other = threading.Thread(target=x.sin)
        other.start()
        other.join()
        x.view(3)
    x.cos()
    assert log == ["view"]


def test_a_transform_mode_decides_what_a_primitive_means_above_autograd():
    class Doubling(TransformMode):
        def bind(self, call, operands, out):
            return [2 * result for result in call.bind(operands, out)]

    x = refflow.zeros(3, requires_grad=True)
    with Doubling():
        y = x.exp()
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [2, 2, 2]


def test_a_kernel_mode_sees_the_kernels_of_both_passes():
    class Names(KernelMode):
        def __init__(self):
            self.seen = []

        def launch(self, launch, tensors):
            self.seen.append(launch.call.primitive.name)
            launch.run(tensors)

    x, seed = refflow.zeros(3, requires_grad=True), refflow.ones(3)
    with Names() as names:
        x.sin().backward(seed)
    assert names.seen[:3] == ["sin", "cos", "mul"]
    assert x.grad.tolist() == [1, 1, 1]
