"""The kernels of linear algebra, which call the LAPACK that SciPy ships from a loop in C."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from typing import Any

from refflow._fast.runtime.message import CKernel
from refflow._fast.runtime.native import ffi, lib

# The idle threads of SciPy's OpenBLAS spin for 2²⁸ cycles by default, which takes cores from the
# kernels that follow. This sets the time to 2¹⁸ cycles. OpenBLAS reads it when it is loaded.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")

_POINTER = ctypes.c_void_p

# Each routine's name for real and for complex matrices.
_ROUTINES = {
    lib.GETRF: ("getrf", "getrf"),
    lib.POTRF: ("potrf", "potrf"),
    lib.TRSM: ("trsm", "trsm"),
    lib.TRSV: ("trsv", "trsv"),
    lib.GEQRF: ("geqrf", "geqrf"),
    lib.ORGQR: ("orgqr", "ungqr"),
    lib.SYEVD: ("syevd", "heevd"),
    lib.GESDD: ("gesdd", "gesdd"),
    lib.GEEV: ("geev", "geev"),
}


@cache
def _link_routines() -> None:
    """Gives C the addresses of the routines, which SciPy publishes for Cython in capsules."""
    from scipy.linalg import cython_blas, cython_lapack

    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
    # A capsule's name is its C signature. If LAPACK takes 64-bit sizes, no routine is linked, and
    # the kernels decline every call.
    if not name_of(capsules["sgetrf"]).startswith(b"void (int *"):
        return
    for routine, (real, complex) in _ROUTINES.items():
        for at, name in enumerate([f"s{real}", f"d{real}", f"c{complex}", f"z{complex}"]):
            address = address_of(capsules[name], name_of(capsules[name]))
            lib.lapack_routines[routine][at] = ffi.cast("void *", address)
    library = ctypes.CDLL(cython_blas.__file__)
    for prefix in "scipy_openblas", "openblas":
        if hasattr(library, f"{prefix}_set_num_threads"):
            get, set = (library[f"{prefix}_{verb}_num_threads"] for verb in ("get", "set"))
            lib.get_lapack_threads = ffi.cast("int (*)(void)", ctypes.cast(get, _POINTER).value)
            lib.set_lapack_threads = ffi.cast("void (*)(int)", ctypes.cast(set, _POINTER).value)


class LapackKernel(CKernel):
    """A C kernel that needs LAPACK. SciPy is slow to import, so the first call imports it."""

    def run(self, *call: Any) -> bool:
        _link_routines()
        return super().run(*call)
