"""Shares memory with other libraries, through DLPack and the CUDA array interface.

NumPy creates and consumes the capsules, so that their deleters are written in C and are safe to
call at any time. NumPy knows neither bfloat16 nor GPUs, but it never reads the elements. We
therefore present the memory to NumPy as unsigned integers on the host, and write the true dtype and
device into the capsule's struct.
"""

from __future__ import annotations

import ctypes
import importlib
from types import SimpleNamespace
from typing import Any

import numpy as np

from refflow.core.tensor import devices, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense, strided
from refflow.core.tensor.storage import Array, Region, storage_over
from refflow.core.tensor.tensor import Tensor, wrap

_HOST, _CUDA, _PINNED = 1, 2, 3  # DLPack's device types.
_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL = 0, 1, 2, 4, 5, 6  # DLPack's type codes.
_FLOAT4 = 17  # A packed pair is described as two lanes of 4 bits.
_DTYPES = {
    (code, 8 * dtype.itemsize): dtype
    for code, members in {
        _INT: (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64),
        _UINT: (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64),
        _FLOAT: (dtypes.float16, dtypes.float32, dtypes.float64),
        _BFLOAT: (dtypes.bfloat16,),
        _COMPLEX: (dtypes.complex32, dtypes.complex64, dtypes.complex128),
        _BOOL: (dtypes.bool,),
        10: (dtypes.float8_e4m3fn,),
        11: (dtypes.float8_e4m3fnuz,),
        12: (dtypes.float8_e5m2,),
        13: (dtypes.float8_e5m2fnuz,),
        14: (dtypes.float8_e8m0fnu,),
        _FLOAT4: (dtypes.float4_e2m1fn_x2,),
    }.items()
    for dtype in members
}
_CODES = {dtype: code for (code, _), dtype in _DTYPES.items()}
_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"
_FLAGS_AT, _TENSOR_AT, _READ_ONLY = 24, 32, 1  # Byte offsets and a flag in a versioned capsule.
_NO_WAITING = -1  # A stream of -1 asks for no synchronisation.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The first fields of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _Foreign(Region):
    """Another library's memory, which stays valid as long as its owner is alive."""

    def __init__(self, address: int, nbytes: int, owner: object, read_only: bool = False) -> None:
        super().__init__(address, nbytes)
        self.__array_interface__["data"] = address, read_only
        self.owner = owner


def gpu_side() -> Any:
    return importlib.import_module("refflow._cuda.runtime.sharing")


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def device_of(x: Tensor) -> tuple[int, int]:
    if x.is_meta:
        raise ValueError("a tensor on the meta device has no memory to share")
    return (_HOST, 0) if x.device.index is None else (_CUDA, x.device.index)


def export(
    x: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Returns a DLPack capsule of the tensor's memory.

    On a GPU, the consumer's `stream` waits until the tensor's values are ready.
    """
    if x.requires_grad:
        raise BufferError("a tensor that requires grad cannot be exported; call detach() first")
    if stream is not None and type(stream) is not int:
        raise TypeError(f"stream must be an int or None, not {stream!r}")
    if dl_device is not None and tuple(dl_device) != device_of(x):
        if copy is False:
            raise ValueError(f"a tensor on {x.device} cannot reach {dl_device} without a copy")
        x = x.to(_device(*dl_device))
    elif copy:
        x = x.clone()
    if stream not in (None, _NO_WAITING) and not (x.is_cuda and stream and stream > 0):
        raise BufferError(f"{stream} is not a stream for a tensor on {x.device}")
    waiting = None if stream == _NO_WAITING else stream or 1
    return _capsule(x, waiting, max_version)


def to_dlpack(tensor: Tensor) -> Any:
    """Returns a capsule that shares the tensor's memory and can be consumed once.

    It does not synchronise any CUDA stream.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_dlpack(): expected a tensor, not {type(tensor).__name__}")
    return _capsule(tensor, None, None)


def _capsule(x: Tensor, stream: int | None, max_version: tuple[int, int] | None) -> Any:
    meta, where = x._desc, device_of(x)
    if meta.conj or meta.neg:
        bit = "conj" if meta.conj else "neg"
        raise BufferError(f"the tensor's {bit} bit is set; call resolve_{bit}() first")
    if x.layout.name != "strided" or meta.dtype not in _CODES:
        raise BufferError(f"DLPack cannot describe a {x.layout.name} {meta.dtype.name} tensor")
    itemsize = meta.dtype.itemsize
    carrier = np.dtype(f"u{itemsize}" if itemsize <= 8 else np.complex128)
    if not meta.numel:
        array: Array = np.empty(meta.shape, carrier)
    else:
        storage = x._storage
        owner: object
        if x.is_cuda:
            address, owner = gpu_side().lend(x, stream), storage
        else:
            owner = storage.lend()
            address = storage.address + x._offset
        span = np.asarray(_Foreign(address, meta.nbytes, owner, storage.read_only))
        array = np.ndarray(meta.shape, carrier, span, 0, [n * itemsize for n in meta.strides])
    capsule = array.__dlpack__(max_version=max_version)
    header, _ = _read_header(capsule)
    header.device_type, header.device_id = where
    header.code = _CODES[meta.dtype]
    if header.code == _FLOAT4:
        header.bits, header.lanes = 4, 2
    if x.is_cuda and not meta.numel:
        header.data = None
    return capsule


def from_dlpack(
    ext_tensor: Any, *, device: devices.Device | None = None, copy: bool | None = None
) -> Tensor:
    """Returns a tensor that shares the memory of a capsule, or of any object with `__dlpack__`.

    Read-only memory gives a tensor that refuses writes. Negative strides need `copy=True`.
    """
    x = _consume(ext_tensor if is_capsule(ext_tensor) else _request_capsule(ext_tensor), bool(copy))
    if device is not None and devices.placed(device) is not x.device:
        if copy is False:
            raise ValueError(f"from_dlpack(): {x.device} memory is not on {device} without a copy")
        return x.to(device)
    return x


def _request_capsule(source: Any) -> Any:
    if not hasattr(source, "__dlpack__"):
        kind = type(source).__name__
        raise RuntimeError(f"from_dlpack(): a {kind} is not a capsule and has no __dlpack__")
    device_type, index = source.__dlpack_device__()
    request = {"stream": gpu_side().stream_on(index)} if device_type == _CUDA else {}
    try:
        return source.__dlpack__(**request, max_version=(1, 0))
    except TypeError:  # The producer predates DLPack 1.0.
        return source.__dlpack__(**request)


def _consume(capsule: Any, copy: bool) -> Tensor:
    header, read_only = _read_header(capsule)
    true = header.device_type, header.code, header.bits, header.lanes
    device, dtype = _device(header.device_type, header.device_id), _dtype(header)
    header.device_type, header.code = _HOST, _UINT if header.bits <= 64 else _COMPLEX
    header.bits, header.lanes = 8 * dtype.itemsize, 1
    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **request: capsule))
    finally:
        header.device_type, header.code, header.bits, header.lanes = true
    strides = [stride // dtype.itemsize for stride in array.strides]
    backwards = [dim for dim, stride in enumerate(strides) if stride < 0 and array.shape[dim] > 1]
    if backwards and array.size and not copy:
        raise BufferError(f"from_dlpack(): strides {strides} are negative; pass copy=True")
    array = np.flip(array, tuple(backwards)) if backwards else array
    meta = strided(array.shape, tuple(map(abs, strides)), dtype, device, False, False)
    x = _tensor_at(array.ctypes.data, meta, array, read_only, None)
    return x.flip(backwards) if backwards else x.clone() if copy else x


def _tensor_at(
    address: int, meta: TensorMeta, owner: Any, read_only: bool, stream: int | None
) -> Tensor:
    if address % meta.dtype.itemsize and meta.numel and meta.device.index is not None:
        raise BufferError(f"the address {address:#x} is not aligned for {meta.dtype.name}")
    if meta.device.index is not None:
        storage = gpu_side().borrow(address, meta.nbytes, meta.device.index, owner, stream)
    else:
        memory = _Foreign(address, meta.nbytes, owner, read_only)
        storage = storage_over(np.asarray(memory) if meta.numel else np.empty(0, np.uint8))
        storage.loans = 1
    storage.read_only = read_only
    return wrap(storage, 0, meta)


def _read_header(capsule: Any) -> tuple[_Header, bool]:
    """Returns the struct inside a capsule, and whether its memory is read-only."""
    name = _capsule_name(capsule)
    if name not in (_PLAIN, _VERSIONED):
        raise RuntimeError(
            "from_dlpack(): the capsule is not DLPack's, or has already been consumed"
        )
    address = _capsule_pointer(capsule, name)
    if name == _PLAIN:
        return _Header.from_address(address), False
    if (major := ctypes.c_uint32.from_address(address).value) != 1:
        raise BufferError(f"from_dlpack(): the capsule is of DLPack {major}, not of DLPack 1")
    flags = ctypes.c_uint64.from_address(address + _FLAGS_AT).value
    return _Header.from_address(address + _TENSOR_AT), bool(flags & _READ_ONLY)


def _device(device_type: int, index: int) -> devices.device:
    if device_type not in (_HOST, _CUDA, _PINNED):
        raise BufferError(f"DLPack's device type {device_type} is neither the host nor CUDA")
    return devices.device("cuda", index) if device_type == _CUDA else devices.CPU


def _dtype(header: _Header) -> dtypes.dtype:
    key = header.code, header.bits * header.lanes
    if header.lanes != (2 if header.code == _FLOAT4 else 1) or key not in _DTYPES:
        found = f"code {header.code}, {header.bits} bits and {header.lanes} lanes"
        raise BufferError(f"from_dlpack(): no dtype has {found}")
    return _DTYPES[key]


def cuda_array_interface(x: Tensor) -> dict[str, Any]:
    meta = x._desc
    if not x.is_cuda:
        raise AttributeError(f"a tensor on {x.device} has no __cuda_array_interface__")
    if x.requires_grad:
        raise RuntimeError("a tensor that requires grad cannot be exported; call detach() first")
    if meta.conj or meta.neg:
        raise RuntimeError("call resolve_conj() and resolve_neg() before exporting this tensor")
    itemsize = meta.dtype.itemsize
    return {
        "shape": meta.shape,
        "typestr": np.dtype(meta.dtype.numpy).str if meta.dtype.in_numpy else f"<V{itemsize}",
        "strides": None if meta.is_contiguous else tuple(n * itemsize for n in meta.strides),
        "data": (gpu_side().lend(x, None) if meta.numel else 0, x._storage.read_only),
        "stream": gpu_side().stream_on(x.device.index),
        "version": 3,
    }


def from_cuda_array(source: Any) -> Tensor:
    """Returns a tensor that shares the memory of any object with `__cuda_array_interface__`."""
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked CUDA array cannot become a tensor")
    (address, read_only), typestr = interface["data"], interface["typestr"]
    if not np.dtype(typestr).isnative:
        raise ValueError(f"the byte order of {typestr!r} is not the GPU's")
    dtype = dtypes.bfloat16 if typestr[1:] == "V2" else dtypes.of_numpy(np.dtype(typestr))
    meta = dense(interface["shape"], dtype, devices.device("cuda", gpu_side().index_of(address)))
    if (strides := interface.get("strides")) is not None:
        if any(stride < 0 or stride % dtype.itemsize for stride in strides):
            raise ValueError(
                f"strides {strides} are not non-negative multiples of {dtype.itemsize} bytes"
            )
        meta = meta.restrided(meta.shape, [stride // dtype.itemsize for stride in strides])
    return _tensor_at(address, meta, source, read_only, interface.get("stream"))
