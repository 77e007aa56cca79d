"""Running a function on the C kernels alone, and holding it to the reference."""

import ctypes
import mmap

import numpy as np

import refflow
from refflow._fast import backend
from refflow._fast.runtime.fast_backend import Fast
from refflow.core.dispatch.backend import using
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.storage import Storage
from refflow.core.tensor.tensor import wrap

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(meta):
    """A tensor that ends at a forbidden page, and is all NaN until it is written."""
    end = -(-meta.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    memory[:] = 0xFF
    assert _mprotect(memory.ctypes.data + end, mmap.PAGESIZE, 0) == 0
    start = end - meta.nbytes
    return wrap(Storage(meta.nbytes, memory[start:end], memory.ctypes.data + start), 0, meta)


class Guarded(Fast):
    """The fast backend, whose tensors end at a forbidden page. It notes the kernels that ran."""

    def __init__(self):
        super().__init__("fast")
        self.kernels, self.links = backend.kernels, backend.links
        self.ran = []

    def allocate(self, meta):
        return guarded(meta)

    def run(self, primitive, *call):
        has_run = super().run(primitive, *call)
        self.ran += [primitive] * has_run
        return has_run


class KernelsOnly(Guarded):
    """The same without its fallback."""

    def fallback(self, call):
        def refuse(*tensors):
            raise AssertionError(f"no kernel for {call.primitive} on {call.metas}")

        return refuse


def on_kernels(function, *args):
    strict = KernelsOnly()
    with using(strict):
        result = function(*args)
    assert strict.ran
    return result


def on_reference(function, *args):
    with refflow.set_backend("reference"):
        return function(*args)


def values(tensor):
    """A NumPy array that holds the tensor's values exactly, made without the kernels."""
    wide = refflow.float64 if tensor.dtype.is_floating_point else tensor.dtype
    return on_reference(lambda: tensor.detach().to(wide).numpy())


def assert_same(actual, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        np.testing.assert_array_equal(values(actual), values(expected), strict=True)


def assert_exact(function, *args):
    assert_same(on_kernels(function, *args), on_reference(function, *args))


def tensor_of(array, dtype):
    source = refflow.from_numpy(np.array(array))
    return on_reference(guarded(dense(source.shape, dtype)).copy_, source)


def small_integers(*shape, dtype=refflow.float32, low=-3, high=3, seed=0):
    """Numbers whose sums and products are exact in any order."""
    return tensor_of(np.random.default_rng([seed, *shape]).integers(low, high + 1, shape), dtype)


def random(*shape, dtype=refflow.float32, seed=0):
    """Normal numbers, with normal imaginary parts if the dtype is complex."""
    real, imag = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return tensor_of(real + 1j * imag if dtype.is_complex else real, dtype)


def widened(x):
    if not (refflow.is_tensor(x) and (x.is_floating_point() or x.is_complex())):
        return x
    wide = on_reference(x.detach().to, refflow.complex128 if x.is_complex() else refflow.float64)
    return wide.clone().requires_grad_(x.requires_grad)


def assert_close(function, *args, roundings=8, run=on_kernels):
    """Holds each result to the reference in double precision, relative to its largest element."""
    actual, expected = run(function, *args), on_reference(function, *map(widened, args))
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for found, wanted in pairs:
        unit = refflow.finfo(found.dtype).eps if found.dtype.is_inexact else 0
        found, wanted = values(found.resolve_conj()), values(wanted.resolve_conj())
        limit = roundings * unit * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=limit)


def with_gradients(function):
    """Makes a function also return the gradients of the arguments that require them."""

    def differentiated(*args):
        result = function(*args)
        seed = tensor_of(np.random.default_rng(1).integers(-3, 4, result.shape), result.dtype)
        leaves = [x for x in args if refflow.is_tensor(x) and x.requires_grad]
        return result.detach(), *refflow.autograd.grad(result, leaves, seed)

    return differentiated


def on_fast(function, *args):
    """Allows the fallbacks, some of which are made of kernels."""
    with using(Guarded()):
        return function(*args)
